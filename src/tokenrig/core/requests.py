"""What an engine is asked to do, whichever API the request came through."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

Temperature = Annotated[float, Meta(ge=0, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
TokenCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How tokens are chosen. `None` leaves a value to the model's configuration."""

    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    max_tokens: TokenCount | None = None

    def over(self, defaults: "Sampling") -> "Sampling":
        given = msgspec.structs.asdict(self).items()
        return msgspec.structs.replace(defaults, **{k: v for k, v in given if v is not None})


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None


class Conversation(msgspec.Struct, frozen=True, tag=True):
    messages: tuple[Message, ...]
    template_options: dict[str, Any] = {}


class RawText(msgspec.Struct, frozen=True, tag=True):
    """Text to continue as it is. Special tokens written in it are special tokens."""

    text: str


class TokenIds(msgspec.Struct, frozen=True, tag=True):
    ids: tuple[int, ...]


Prompt = Conversation | RawText | TokenIds


class Generation(msgspec.Struct, frozen=True, omit_defaults=True):
    """`n` continuations of each prompt. Choice `i` of prompt `p` has the index `p * n + i`."""

    prompts: tuple[Prompt, ...]
    sampling: Sampling = Sampling()
    n: int = 1
    stop: tuple[str, ...] = ()
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    ignore_eos: bool = False
    # None asks for no logprobs; 0 for the chosen token's alone.
    top_logprobs: int | None = None

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n
