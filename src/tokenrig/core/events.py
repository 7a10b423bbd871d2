"""The events that an engine streams. Each choice has one `Finish`, and `Usage` comes last."""

from itertools import pairwise
from typing import Annotated, Any

import msgspec

# OpenAI's logprob for a token that is too unlikely to have one. JSON has no infinity.
IMPOSSIBLE = -9999.0
# The logprob of an echoed prompt's first token, which nothing predicts.
UNSCORED = float("nan")

FinishReason = Annotated[
    str,
    msgspec.Meta(description="stop, length, tool_calls, content_filter, or a remote's own word."),
]


class _Event(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Text(_Event, frozen=True):
    """Never empty, and always whole characters."""

    choice: int
    text: str
    # A provider marked it as the model's refusal to answer.
    refusal: bool = False


class Reasoning(_Event, frozen=True):
    """Never empty."""

    choice: int
    text: str


class ToolCallStart(_Event, frozen=True, repr_omit_defaults=True):
    """A choice's calls are numbered from 0, in the order in which they start."""

    choice: int
    index: int
    id: str
    name: str
    # The same as `ToolCall.extra_content`.
    extra_content: Any = None


class ToolCallArguments(_Event, frozen=True):
    """The next piece of a call's JSON. Never empty, and every call has at least one."""

    choice: int
    index: int
    text: str


class TokenLogprob(msgspec.Struct, frozen=True, array_like=True):
    piece: bytes
    logprob: float

    @property
    def token(self) -> str:
        return self.piece.decode(errors="replace")


class Logprobs(_Event, frozen=True):
    """One generated or echoed token. It comes before any text that the token releases."""

    choice: int
    chosen: TokenLogprob
    top: tuple[TokenLogprob, ...]
    # Characters in the choice's text before this token.
    offset: int


class Finish(_Event, frozen=True):
    choice: int
    reason: FinishReason
    # The stop string that ended the choice, if one did.
    stop_reason: str | None = None


class Timings(msgspec.Struct, frozen=True):
    queue_ms: float
    prefill_ms: float
    decode_ms: float

    @classmethod
    def between(cls, *marks: float) -> "Timings":
        """Takes the times, in seconds, of a request's arrival, start, first token and end."""
        return cls(*(round(1000 * (end - start), 3) for start, end in pairwise(marks)))


class Usage(_Event, frozen=True):
    """`None` is what the engine did not report."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    timings: Timings | None = None
    reasoning_tokens: int | None = None


class Extras(_Event, frozen=True, repr_omit_defaults=True):
    """A remote's own fields, such as citations, signatures or a cost, by their place in a chat.

    It comes before its choice's `Finish`. An earlier one may bring the signatures of the reasoning
    ahead of the text and calls, and the later one then has those too.
    """

    choice: int
    message: dict[str, Any] = {}
    # For each call's id, the fields that arrived too late for its `ToolCallStart`.
    calls: dict[str, dict[str, Any]] = {}
    of_choice: dict[str, Any] = {}
    # Only the first choice has these two.
    reply: dict[str, Any] = {}
    usage: dict[str, Any] = {}


Event = Text | Reasoning | ToolCallStart | ToolCallArguments | Logprobs | Extras | Finish | Usage


class Vectors(msgspec.Struct, frozen=True):
    """The answer to an `Embedding`: a row for each input, as little-endian float32."""

    rows: list[bytes]
    input_tokens: int | None
    # The headers of a remote's response that we pass on to our client.
    headers: dict[str, str] = {}
