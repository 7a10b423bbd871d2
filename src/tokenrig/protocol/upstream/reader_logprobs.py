"""A remote's logprobs, in the shape of chat or of text completions."""

import codecs
import math
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Annotated

import msgspec

from tokenrig.core.events import IMPOSSIBLE, UNSCORED, Logprobs, TokenLogprob

_SPELT_BYTES = re.compile(r"bytes:((?:\\x[0-9a-fA-F]{2})+)")


class _Entry(msgspec.Struct):
    token: str | None = None
    logprob: float | None = None
    bytes: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[_Entry] | None" = None


class GivenLogprobs(msgspec.Struct):
    content: list[_Entry] | None = None
    refusal: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class LogprobReader:
    """For one choice. Offsets are counted here, since a remote's may include the prompt."""

    def __init__(self, choice: int, top: int, *, echo: bool = False) -> None:
        self._echo = echo
        self.count = 0
        self._choice = choice
        self._top = top
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, given: GivenLogprobs) -> Iterator[Logprobs]:
        for chosen, others in _tokens(given):
            # Text completions list the chosen token even when it is not among the likeliest.
            top = sorted(others, key=lambda entry: -entry.logprob)[: self._top]
            if self._echo and not self.count and chosen.logprob == IMPOSSIBLE:
                chosen = TokenLogprob(chosen.piece, UNSCORED)
            self.count += 1
            yield Logprobs(self._choice, chosen, tuple(top), self._offset)
            self._offset += len(self._characters.decode(chosen.piece))


def _tokens(given: GivenLogprobs) -> Iterator[tuple[TokenLogprob, list[TokenLogprob]]]:
    if entries := given.content or given.refusal:
        for entry in entries:
            yield _of_entry(entry), list(map(_of_entry, entry.top_logprobs or ()))
        return
    rows = zip_longest(given.tokens or (), given.token_logprobs or (), given.top_logprobs or ())
    for token, logprob, top in rows:
        if token is not None:
            yield _of_text(token, logprob), [_of_text(*pair) for pair in (top or {}).items()]


def _of_entry(entry: _Entry) -> TokenLogprob:
    if entry.bytes is None:
        return _of_text(entry.token or "", entry.logprob)
    return TokenLogprob(bytes(entry.bytes), _finite(entry.logprob))


def _of_text(token: str, logprob: float | None) -> TokenLogprob:
    spelt = _SPELT_BYTES.fullmatch(token)
    piece = bytes.fromhex(spelt[1].replace("\\x", "")) if spelt else token.encode()
    return TokenLogprob(piece, _finite(logprob))


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else IMPOSSIBLE
