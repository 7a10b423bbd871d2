"""Reads tool arguments that are written as raw text between tags, and turns them into JSON."""

import math
import re
from collections.abc import Mapping
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from tokenrig.chat_format.argument_types import ANY, argument_kinds, kind_of
from tokenrig.chat_format.parsing.event_builder import EventBuilder
from tokenrig.chat_format.parsing.literals import JSON, escaped, read_value, to_json
from tokenrig.chat_format.parsing.markup import (
    Names,
    Words,
    read_or_leave,
    read_pattern,
    skip_closers,
)
from tokenrig.chat_format.parsing.text_stream import Sink, TextStream, Waits, drop, marker_set
from tokenrig.chat_format.tool_formats.syntax import Key, Kind, Pattern, Tagged, markers_in

_STRING = frozenset({"string"})
# Where a string is allowed too, a longer value is never taken for a number, boolean or null.
_LONGEST_SCALAR = 64
_SCALAR = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|[Tt]rue|[Ff]alse|null|None", re.ASCII)
_MAY_BE_SCALAR = re.compile(r"[-+.\deE]+|[TtFfNn][a-z]{0,4}")


class CallEnds(NamedTuple):
    """How to tell that a call is over, though the closing tag of its last value never came."""

    markers: tuple[str, ...]
    # What the next call may begin with.
    heads: tuple[Pattern, ...]
    names: Names


class TaggedReader:
    """Reads the arguments of one call. If `ends` is None, only a closing tag can end a value."""

    def __init__(
        self,
        source: TextStream,
        body: Tagged,
        parameters: Mapping[str, Any] | None,
        ends: CallEnds | None,
        out: EventBuilder,
    ) -> None:
        self._source = source
        self._body = body
        self._parameters = parameters
        self._ends = ends
        self._out = out
        self._keys: set[str] = set()
        self._opener = next(markers_in(body.key))
        self._triggers = tuple(next(markers_in(head)) for head in ends.heads) if ends else ()
        others = (self._opener, *ends.markers, *self._triggers) if ends else ()
        self._stops = (body.end, *others)
        # A newline before one of these markers is markup, and not part of the value.
        led = (body.end,) * body.padded + others * (body.key[0] == "\n")
        self._needles = marker_set(*self._stops, *(f"\n{marker}" for marker in led))
        # Before this position, any marker that would end a call is known to be part of a value.
        self._data_until = 0
        # The results of looking ahead are cached, so that no text is searched twice.
        self._closer_at: float = -1
        self._keys_ahead: set[str] | None = None
        # The state of the current value: whether it may be a string, and its position if it began
        # on a line of its own.
        self._is_text = False
        self._own_line: int | None = None

    def read(self) -> Waits[None]:
        """Reads the arguments, and emits them as JSON.

        If the token limit cuts the call off, the JSON is left unclosed, so that it can't be
        mistaken for a complete call.
        """
        source, body, out = self._source, self._body, self._out
        if body.whole and (yield from read_or_leave(source, body.whole[:1])) is not None:
            yield from read_value(source, out.arguments, (*body.whole[1:], *self._stops), JSON)
            yield from skip_closers(source, body.whole[1:])
            return
        separator = "{"
        while (words := (yield from read_or_leave(source, body.key))) is not None:
            if words[Key] in self._keys:
                # This key's first value has been emitted already, so the repeat becomes text.
                out.text(f"{words[Key]}: ")
                yield from self._begin_value(_STRING)
                yield from self._to_end(out.text)
                continue
            out.arguments(f"{separator}{encode_basestring(words[Key])}: ")
            separator = ", "
            self._keys.add(words[Key])
            yield from self._value(self._kinds(words))
        if source.exhausted and source.cut:
            out.arguments(separator.strip(", "))
        elif separator != "{":
            out.arguments("}")

    def _kinds(self, words: Words) -> frozenset[str]:
        for piece in self._body.key:
            if isinstance(piece, Kind):
                return _STRING if words[Kind] == piece.string else ANY - _STRING
        return argument_kinds(self._parameters, words[Key])

    def _begin_value(self, kinds: frozenset[str]) -> Waits[None]:
        padded = self._body.padded and (yield from self._source.takes("\n"))
        self._is_text, self._own_line = "string" in kinds, self._source.place if padded else None

    def _value(self, kinds: frozenset[str]) -> Waits[None]:
        source, out = self._source, self._out
        yield from self._begin_value(kinds)
        space = "" if "string" in kinds else (yield from source.spaces())
        if "string" not in kinds and (yield from source.peek()) in ("{", "["):
            yield from read_value(source, out.arguments, self._stops, JSON)
            yield from source.spaces()
            yield from self._to_end(out.text)
        else:
            raw = _Raw(kinds, out.arguments)
            raw.add(space)
            raw.end(whole=(yield from self._to_end(raw.add)) or not source.cut)

    def _to_end(self, sink: Sink) -> Waits[bool]:
        """Passes the rest of a value to `sink`. Returns False if the text ends before the value."""
        source = self._source
        while found := (yield from source.until(self._needles, sink)):
            marker = found.removeprefix("\n")
            if marker == self._body.end:
                source.take(len(found))
                return True
            start = source.hold()
            ends_here = self._next_key if marker == self._opener else self._call_over
            over = yield from ends_here(self._is_in_place(found))
            source.back_to(start)
            source.release()
            if over:
                return True
            sink(source.take(len(found)))
        return False

    def _is_in_place(self, found: str) -> bool:
        """Whether a marker stands where the format has markup, and not in the middle of a text."""
        if not self._is_text or self._body.key[0] != "\n":
            return True
        if found[0] == "\n" or self._source.place == self._own_line:
            return True
        # Where a closing tag follows its value on the same line, the call's end may do so too.
        return self._own_line is None and found not in (self._opener, *self._triggers)

    def _next_key(self, in_place: bool) -> Waits[bool]:
        """Whether another argument begins here.

        A key counts as part of the current value if it is unknown, or if it also appears elsewhere
        in the call.
        """
        source = self._source
        words = yield from read_pattern(source, self._body.key)
        if words is None or not (key := words[Key]) or key in self._keys:
            return False
        declared = (self._parameters or {}).get("properties")
        if declared and isinstance(declared, dict) and key not in declared:
            return False
        if in_place and self._is_text and self._own_line is not None:
            in_place = (yield from source.peek()) == "\n"
        if not in_place:
            return (yield from self._never_closed())
        if self._keys_ahead is None:
            self._keys_ahead = yield from self._keys_after_closers()
        return key not in self._keys_ahead

    def _keys_after_closers(self) -> Waits[set[str]]:
        """Returns the keys that follow a closing tag in the rest of the call.

        These are certain to be keys, and not part of a value.
        """
        source, keys = self._source, set[str]()
        while (yield from self._to_closer_or_call()) == self._body.end:
            source.take(len(self._body.end))
            if (words := (yield from read_pattern(source, self._body.key))) is None:
                break
            keys.add(words[Key])
        return keys

    def _call_over(self, in_place: bool) -> Waits[bool]:
        """Whether the next call, or the reply's end, comes before the value's closing tag."""
        source = self._source
        if source.place < self._data_until:
            return False
        if not in_place:
            return (yield from self._never_closed())
        found = yield from self._to_closer_or_call()
        if found in self._triggers:
            return True
        self._data_until = source.place
        return found is None and not source.cut

    def _to_closer_or_call(self) -> Waits[str | None]:
        """Skips to the next closing tag or call, and returns its marker.

        A closing tag is left unread.
        """
        source, ends = self._source, self._ends
        assert ends is not None
        markers = marker_set(self._body.end, *self._triggers)
        while (found := (yield from source.until(markers, drop))) and found != self._body.end:
            start = source.place
            for head in ends.heads:
                if (yield from ends.names.read_in(source, head)):
                    return found
                source.back_to(start)
            source.take(len(found))
        return found

    def _never_closed(self) -> Waits[bool]:
        """Whether the model ends its reply without another closing tag."""
        source = self._source
        if self._closer_at < source.place:
            found = yield from source.until(marker_set(self._body.end), drop)
            self._closer_at = source.place if found else math.inf
        return self._closer_at == math.inf and not source.cut


class _Raw:
    """Buffers a raw value until it can only be a string, and streams it from then on."""

    def __init__(self, kinds: frozenset[str], emit: Sink) -> None:
        self._kinds = kinds
        self._emit = emit
        self._held: list[str] | None = []
        # Whether the value's type can be decided only when it is complete.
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
