"""Arguments that each stand between tags, as raw text. The JSON around them is ours."""

import re
from collections.abc import Mapping
from json.encoder import encode_basestring
from typing import Any

from tokenrig.dialects.formats.syntax import Key, Kind, Tagged
from tokenrig.dialects.kinds import ANY, argument_kinds, kind_of
from tokenrig.dialects.parsing.literals import JSON, escaped, read_value, to_json
from tokenrig.dialects.parsing.markup import Words, read_or_leave, skip_closers
from tokenrig.dialects.parsing.source import Sink, Source, Waits, needles
from tokenrig.dialects.parsing.transcript import Transcript

_STRING = frozenset({"string"})
# Where a string is allowed too, only these are taken for something else.
_LONGEST_SCALAR = 64
_SCALAR = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|[Tt]rue|[Ff]alse|null|None", re.ASCII)
_MAY_BE_SCALAR = re.compile(r"[-+.\deE]+|[TtFfNn][a-z]{0,4}")


def read_tagged(
    source: Source, body: Tagged, parameters: Mapping[str, Any] | None, out: Transcript
) -> Waits[None]:
    """If the limit cuts the call off, its JSON is left open, so that it can't pass for whole."""
    if body.whole and (yield from read_or_leave(source, body.whole[:1])) is not None:
        yield from read_value(source, out.arguments, body.whole[1:], JSON)
        yield from skip_closers(source, body.whole[1:])
        return
    separator = "{"
    while (words := (yield from read_or_leave(source, body.key))) is not None:
        out.arguments(f"{separator}{encode_basestring(words[Key])}: ")
        separator = ", "
        yield from _value(source, body, _kinds(body, words, parameters), out)
    if source.exhausted and source.cut:
        out.arguments(separator.strip(", "))
    elif separator != "{":
        out.arguments("}")


def _kinds(body: Tagged, words: Words, parameters: Mapping[str, Any] | None) -> frozenset[str]:
    for piece in body.key:
        if isinstance(piece, Kind):
            return _STRING if words[Kind] == piece.string else ANY - _STRING
    return argument_kinds(parameters, words[Key])


def _value(source: Source, body: Tagged, kinds: frozenset[str], out: Transcript) -> Waits[None]:
    ends = needles(body.end, f"\n{body.end}") if body.padded else needles(body.end)
    if body.padded:
        yield from source.takes("\n")
    space = "" if "string" in kinds else (yield from source.spaces())
    if "string" not in kinds and (yield from source.peek()) in ("{", "["):
        yield from read_value(source, out.arguments, (body.end,), JSON)
        yield from source.spaces()
        end = yield from source.until(ends, out.text)
    else:
        raw = _Raw(kinds, out.arguments)
        raw.add(space)
        end = yield from source.until(ends, raw.add)
        raw.end(whole=end is not None or not source.cut)
    source.take(len(end or ""))


class _Raw:
    """A value is streamed as a string from the moment that it can be nothing else."""

    def __init__(self, kinds: frozenset[str], emit: Sink) -> None:
        self._kinds = kinds
        self._emit = emit
        self._held: list[str] | None = []
        # Whether only its end can tell.
        self._waits = "string" not in kinds

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(escaped(text))
        elif text:
            self._held.append(text)
            if not (self._waits or self._may_differ("".join(self._held))):
                self._as_string()

    def end(self, *, whole: bool) -> None:
        if self._held is not None:
            text = "".join(self._held)
            read = to_json(text) if self._waits or _SCALAR.fullmatch(text) else None
            if read and ("string" not in self._kinds or kind_of(read[1]) in self._kinds):
                self._emit(read[0])
                return
            self._as_string()
        self._emit('"' if whole else "")

    def _may_differ(self, text: str) -> bool:
        self._waits = {"{": "object", "[": "array"}.get(text[0]) in self._kinds
        short = len(text) <= _LONGEST_SCALAR and self._kinds != _STRING
        return self._waits or (short and bool(_MAY_BE_SCALAR.fullmatch(text)))

    def _as_string(self) -> None:
        self._emit('"' + escaped("".join(self._held or ())))
        self._held = None
