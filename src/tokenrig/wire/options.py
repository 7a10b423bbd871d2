"""The fields that chat and text completions have in common."""

from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import (
    Generation,
    Penalty,
    Prompt,
    RepetitionPenalty,
    Sampling,
    Share,
    Temperature,
    TokenCount,
    TopK,
)
from tokenrig.wire.body import Body, Unsupported
from tokenrig.wire.messages import NO_TOOLS, UNSUPPORTED_IN_CONVERSATIONS

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
ModelName = Annotated[str | None, Meta(description="May be left out if there is only one.")]

PICK_YOURSELF = "Ask for n choices with logprobs, and pick among them."
_TEXT_ONLY = "This model only writes text."
UNSUPPORTED = UNSUPPORTED_IN_CONVERSATIONS | {
    "functions": Unsupported(NO_TOOLS, ([],)),
    "tool_choice": Unsupported(NO_TOOLS, ("none", "auto")),
    "function_call": Unsupported(NO_TOOLS, ("none", "auto")),
    "web_search_options": Unsupported(NO_TOOLS),
    "response_format": Unsupported("Ask for the format in the prompt.", ({"type": "text"},)),
    "reasoning_effort": Unsupported("Pass the template's own switch in chat_template_kwargs."),
    "verbosity": Unsupported("Ask for the length in the prompt.", ("medium",)),
    "modalities": Unsupported(_TEXT_ONLY, (["text"],)),
    "audio": Unsupported(_TEXT_ONLY),
    "echo": Unsupported("Put the prompt before the reply yourself.", (False,)),
    "suffix": Unsupported("Write the model's infill tokens into the prompt.", ("",)),
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class GenerationBody(Body, kw_only=True, frozen=True):
    hints: ClassVar = frozenset(
        {
            "metadata",
            "parallel_tool_calls",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )

    model: ModelName = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: Annotated[TokenCount, Meta(description="Cut to fit the context.")] | None = None
    max_completion_tokens: TokenCount | None = None
    max_length: Annotated[TokenCount, Meta(description="The same as max_tokens.")] | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[TopK, Meta(description="0 and -1 mean off.")] | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    n: Annotated[int, Meta(ge=1, lt=2**31)] = 1
    stop: str | tuple[str, ...] = ()
    ignore_eos: Annotated[bool, Meta(description="Go on past the model's end tokens.")] = False

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def generation(self, limits: Limits, defaults: Sampling) -> Generation:
        """`defaults` are those of the model's configuration."""
        raise NotImplementedError

    def _generation(
        self,
        prompts: tuple[Prompt, ...],
        top_logprobs: int | None,
        limits: Limits,
        defaults: Sampling,
    ) -> Generation:
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        check_limit("n", self.n, limits, "choices")
        check_limit("stop", len(stop), limits, "stop_strings")
        lengths = (self.max_tokens, self.max_completion_tokens, self.max_length)
        sampling = Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            max_tokens=min(filter(None, lengths), default=None),
        )
        return Generation(
            prompts,
            sampling.over(defaults),
            n=self.n,
            # Forms send an empty string for "none".
            stop=tuple(filter(None, stop)),
            seed=self.seed,
            logit_bias=self.logit_bias,
            ignore_eos=self.ignore_eos,
            top_logprobs=top_logprobs,
        )


def check_limit(param: str, asked: int, limits: Limits, setting: str) -> None:
    if asked > (limit := getattr(limits, setting)):
        raise InvalidInput(
            f"'{param}' asks for {asked}, and the limit is {limit}. "
            f"Ask for less, or raise {setting} under [limits].",
            param=param,
        )
