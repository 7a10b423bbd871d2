"""What an engine answers with. A stream holds one `Finish` a choice, and ends with `Usage`."""

from typing import Literal

import msgspec

FinishReason = Literal["stop", "length"]


class _Event(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Text(_Event, frozen=True):
    """Never empty, and always whole characters."""

    choice: int
    text: str


class TokenLogprob(msgspec.Struct, frozen=True, array_like=True):
    piece: bytes
    logprob: float

    @property
    def token(self) -> str:
        return self.piece.decode(errors="replace")


class Logprobs(_Event, frozen=True):
    """One generated token. It comes before any text that the token releases."""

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


class Usage(_Event, frozen=True):
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    timings: Timings


Event = Text | Logprobs | Finish | Usage
