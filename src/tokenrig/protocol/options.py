"""The fields that requests for generated text have in common."""

from typing import Annotated, Any, ClassVar, cast

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.limits import Limits
from tokenrig.core.requests import (
    Generation,
    Penalty,
    Prompt,
    RawText,
    RepetitionPenalty,
    Sampling,
    Share,
    Temperature,
    TokenCount,
    TokenIds,
    TopK,
)
from tokenrig.protocol.body import Body, Unsupported
from tokenrig.protocol.extensions import GENERATION_FIELDS
from tokenrig.protocol.messages import UNSUPPORTED_IN_CONVERSATIONS
from tokenrig.protocol.tools import ONLY_FUNCTIONS

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
TextsOrTokens = str | Annotated[tuple[str | TokenId | tuple[TokenId, ...], ...], Meta(min_length=1)]
ModelName = Annotated[str | None, Meta(description="May be left out if there is only one.")]

PICK_YOURSELF = "Ask for n choices with logprobs, and pick among them."
_CHAT_ONLY = "Use /v1/chat/completions."
_TEXT_ONLY = "Replies hold only text."
UNSUPPORTED = UNSUPPORTED_IN_CONVERSATIONS | {
    "functions": Unsupported(_CHAT_ONLY, ([],)),
    "function_call": Unsupported(_CHAT_ONLY, ("none", "auto")),
    "web_search_options": Unsupported(ONLY_FUNCTIONS),
    "modalities": Unsupported(_TEXT_ONLY, (["text"],)),
    "audio": Unsupported(_TEXT_ONLY),
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class SampledBody(Body, kw_only=True, frozen=True):
    # Fields of the `Generation` that are dropped, and the request retried, if the model refuses
    # them.
    preferences: ClassVar[tuple[str, ...]] = ()

    model: ModelName = None
    stream: bool = False
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[TopK, Meta(description="0 and -1 mean off.")] | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    ignore_eos: Annotated[bool, Meta(description="Go on past the model's end tokens.")] = False

    def generation(self, limits: Limits, extra: dict[str, Any]) -> Generation:
        raise NotImplementedError

    def left_out(self) -> list[str]:
        """The parts of the request that its `Generation` leaves out, for the log."""
        return []

    def translate(self, error: TokenrigError) -> None:
        """Makes an engine's refusal name the field as this request does."""

    def _sampled(
        self,
        prompts: tuple[Prompt, ...],
        max_tokens: int | None,
        stop: str | tuple[str, ...],
        stop_param: str,
        limits: Limits,
    ) -> Generation:
        stops = (stop,) if isinstance(stop, str) else stop
        check_limit(stop_param, len(stops), limits, "stop_strings")
        sampling = Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            max_tokens=max_tokens,
        )
        return Generation(
            prompts,
            sampling,
            # Forms send an empty string for "none".
            stop=tuple(filter(None, stops)),
            seed=self.seed,
            logit_bias=self.logit_bias,
            ignore_eos=self.ignore_eos,
            streamed=self.stream,
        )


class GenerationBody(SampledBody, kw_only=True, frozen=True):
    """The fields that chats and text completions share."""

    hints: ClassVar = GENERATION_FIELDS | frozenset(
        {
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )

    stream_options: StreamOptions | None = None
    max_tokens: (
        Annotated[int, Meta(ge=0, le=2**63 - 1, description="Cut to fit the context.")] | None
    ) = None
    max_completion_tokens: TokenCount | None = None
    max_length: Annotated[TokenCount, Meta(description="The same as max_tokens.")] | None = None
    n: Annotated[int, Meta(ge=1, lt=2**31)] = 1
    stop: str | tuple[str, ...] = ()

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _generation(
        self,
        prompts: tuple[Prompt, ...],
        top_logprobs: int | None,
        limits: Limits,
        extra: dict[str, Any],
    ) -> Generation:
        check_limit("n", self.n, limits, "choices")
        lengths = filter(None, (self.max_tokens, self.max_completion_tokens, self.max_length))
        return msgspec.structs.replace(
            self._sampled(prompts, min(lengths, default=None), self.stop, "stop", limits),
            n=self.n,
            top_logprobs=top_logprobs,
            newer_limit_name=self.max_completion_tokens is not None,
            extra=extra,
        )


def texts_or_tokens(given: TextsOrTokens, param: str) -> tuple[RawText | TokenIds, ...]:
    items = (given,) if isinstance(given, str) else given
    kinds = set(map(type, items))
    if kinds == {int}:
        return (TokenIds(cast(tuple[int, ...], items)),)
    if int in kinds:
        raise InvalidInput(
            f"'{param}' mixes token ids with other values. Send a text, a list of token ids, "
            "or a list of those.",
            param=param,
        )
    several = cast(tuple[str | tuple[int, ...], ...], items)
    return tuple(RawText(item) if isinstance(item, str) else TokenIds(item) for item in several)


def check_limit(param: str, asked: int, limits: Limits, setting: str) -> None:
    if asked > (limit := getattr(limits, setting)):
        raise InvalidInput(
            f"'{param}' asks for {asked}, and the limit is {limit}. "
            f"Ask for less, or raise {setting} under [limits].",
            param=param,
        )
