"""Reads tool calls in any syntax, including JSON objects that hold a name and arguments."""

import functools
import json

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.parsing.event_builder import EventBuilder
from tokenrig.chat_format.parsing.literals import JSON, read_string, read_value
from tokenrig.chat_format.parsing.markup import (
    Names,
    name_place,
    read_or_leave,
    read_pattern,
    skip_closers,
)
from tokenrig.chat_format.parsing.tagged import CallEnds, TaggedReader
from tokenrig.chat_format.parsing.text_stream import Sink, TextStream, Waits, drop
from tokenrig.chat_format.tool_formats.syntax import (
    Envelope,
    Filler,
    Pattern,
    Syntax,
    Tagged,
    Value,
    markers_in,
)

_ARGUMENTS = ("arguments", "parameters")
_QUOTES = ('"', "'")
_KEYS = tuple(f"{q}{key}{q}" for key in ("name", *_ARGUMENTS, "id", "type") for q in _QUOTES)


def read_envelope(
    source: TextStream, names: Names, out: EventBuilder, stops: tuple[str, ...]
) -> Waits[bool]:
    """Reads an object that holds a name and arguments.

    Returns False, and has emitted nothing, if it fails before the name is complete.
    """
    early: list[str] = []
    separator, given = "{", False
    while (key := (yield from _key(source, separator))) != "name":
        if key is None or (given and key in _ARGUMENTS):
            return False
        given |= key in _ARGUMENTS
        yield from _member(source, early.append if key in _ARGUMENTS else drop, stops)
        source.settled, separator = source.place, ","
    yield from source.spaces()
    quote = yield from source.takes(*_QUOTES)
    if not (quote and (name := (yield from names.read(source, quote)))):
        return False
    source.take(1)
    out.start_call(name)
    out.arguments("".join(early))
    while True:
        start = source.hold()
        key = yield from _key(source, ",")
        if key in ("id", "type") or (key in _ARGUMENTS and not given):
            source.release()
            given |= key in _ARGUMENTS
            yield from _member(source, out.arguments if key in _ARGUMENTS else drop, stops)
            continue
        source.back_to(start)
        if not (yield from _stray(source, out.text, stops)):
            yield from read_or_leave(source, ("}",))
            return True


def _key(source: TextStream, separator: str) -> Waits[str | None]:
    if (yield from read_pattern(source, (separator,))) is None:
        return None
    yield from source.spaces()
    key = yield from source.takes(*_KEYS)
    return key[1:-1] if key and (yield from read_pattern(source, (":",))) is not None else None


def _member(source: TextStream, emit: Sink, stops: tuple[str, ...]) -> Waits[None]:
    """Reads a member's value.

    Some models put the arguments' JSON inside a string, or write null if there are none.
    """
    yield from source.spaces()
    if quote := (yield from source.takes(*_QUOTES)):
        yield from read_string(source, quote, lambda piece: emit(_unescaped(piece)), JSON)
    elif not (yield from source.takes("null", "None")):
        yield from read_value(source, emit, stops, JSON)


def _unescaped(piece: str) -> str:
    try:
        text: str = json.loads(f'"{piece}"')
    except ValueError:
        return piece
    # Half of a surrogate pair stays an escape.
    return text.encode(errors="backslashreplace").decode()


def _stray(source: TextStream, text: Sink, stops: tuple[str, ...]) -> Waits[bool]:
    """Emits an unexpected member as text, unless the token limit cut its key off."""
    if (yield from read_or_leave(source, (",",))) is None:
        return False
    start = source.hold()
    yield from source.spaces()
    first = source.place
    if (yield from source.peek()) not in _QUOTES:
        source.back_to(start)
        return False
    yield from read_value(source, drop, stops, JSON)
    if (yield from read_pattern(source, (":",))) is not None:
        yield from read_value(source, drop, stops, JSON)
    elif source.exhausted and source.cut:
        return False
    size = source.place - first
    source.back_to(first)
    text(source.take(size))
    return True


class CallReader:
    """Reads calls. A call commits once its name is complete: from then on it can't become text."""

    def __init__(self, source: TextStream, expected: Expected, out: EventBuilder) -> None:
        self._source = source
        self._parameters = {tool.name: tool.parameters for tool in expected.tools}
        self._names = Names(self._parameters)
        # The arguments of these tools must be parsed exactly as the grammar constrained them.
        self._exact = {tool.name for tool in expected.tools if tool.strict and expected.constrained}
        self._heads = tuple(s.head for s in expected.format.calls if isinstance(s.body, Tagged))
        self._out = out
        self._framing = expected.format.framing
        # Closing markers that did not appear where expected. They may still come, after stray text.
        self.missing_closers: frozenset[str] = frozenset()

    def read(self, syntax: Syntax) -> Waits[bool]:
        """Reads consecutive calls. Returns False if the first one fails before it commits.

        The caller must have called `source.hold()`.
        """
        source = self._source
        if (yield from read_pattern(source, syntax.open)) is None:
            return False
        if not (yield from self._call(syntax)):
            return False
        while True:
            start = source.hold()
            if (yield from read_pattern(source, syntax.between)) is None:
                break
            item = source.place
            if (yield from self._call(syntax)):
                continue
            source.back_to(item)
            if not ("," in syntax.between and (other := (yield from self._other_item(syntax)))):
                break
            self._out.text(other)
        source.back_to(start)
        yield from self._close(syntax.close)
        source.release()
        return True

    def _call(self, syntax: Syntax) -> Waits[bool]:
        source, stops = self._source, _stops(syntax) + self._framing
        if isinstance(syntax.body, Envelope):
            if (yield from read_pattern(source, syntax.head)) is None:
                return False
            if not (yield from self._envelopes(syntax, stops)):
                return False
        elif not (yield from self._named(syntax, stops)):
            return False
        self._out.end_call()
        yield from self._close(syntax.tail)
        return True

    def _envelopes(self, syntax: Syntax, stops: tuple[str, ...]) -> Waits[bool]:
        """Reads a call's JSON object. Models also write a list of objects, or several in a row."""
        source, out = self._source, self._out
        yield from source.spaces()
        listed = not syntax.first and (yield from source.takes("["))
        in_list = bool(listed) or "," in syntax.between
        # Items that are not calls are emitted as text, but only once the list is known to hold a
        # call.
        others: list[str] = []
        item = source.place
        while not (yield from read_envelope(source, self._names, out, stops)):
            source.back_to(item)
            if syntax.unmarked or not (
                in_list and (other := (yield from self._other_item(syntax)))
            ):
                return False
            others.append(other)
            yield from read_pattern(source, (",",))
            item = source.place
        out.end_call()
        out.text(", ".join(others))
        while in_list or syntax.tail:
            start = source.hold()
            yield from read_pattern(source, (",",))
            item = source.place
            if (yield from read_envelope(source, self._names, out, stops)):
                out.end_call()
                continue
            source.back_to(item)
            if not (other := (yield from self._other_item(syntax))):
                source.back_to(start)
                break
            out.text(other)
        if listed and (yield from read_or_leave(source, (",", "]"))) is None:
            yield from self._close(("]",))
        return True

    def _other_item(self, syntax: Syntax) -> Waits[str]:
        """Returns the text of a list's next item if it is shaped like a call, and otherwise "".

        The caller must have called `source.hold()`.
        """
        source, body = self._source, syntax.body
        yield from source.spaces()
        first = source.place
        if isinstance(body, Value) and not (yield from Names(()).read_in(source, syntax.head)):
            return ""
        style = body if isinstance(body, Value) else JSON
        if (yield from source.peek()) != style.opener:
            return ""
        yield from read_value(source, drop, _stops(syntax) + self._framing, style)
        size = source.place - first
        source.back_to(first)
        return source.take(size)

    def _close(self, closers: Pattern) -> Waits[None]:
        missing = yield from skip_closers(self._source, closers)
        # Brackets and code fences also occur in ordinary text, so they are not looked for later.
        self.missing_closers |= {marker for marker in missing if any(map(str.isalpha, marker))}

    def _named(self, syntax: Syntax, stops: tuple[str, ...]) -> Waits[bool]:
        source, out, head, body = self._source, self._out, syntax.head, syntax.body
        if not (name := (yield from self._names.read_in(source, head))):
            return False
        words = yield from read_or_leave(source, head[name_place(head) + 1 :])
        id = syntax.id.format(name=name, filler=words[Filler]) if syntax.id and words else None
        out.start_call(name, id)
        assert not isinstance(body, Envelope)
        if isinstance(body, Tagged):
            parameters = self._parameters.get(name)
            ends = None if name in self._exact else CallEnds(stops, self._heads, self._names)
            yield from TaggedReader(source, body, parameters, ends, out).read()
            return True
        start = source.hold()
        yield from source.spaces()
        if (yield from source.peek()) == body.opener:
            source.release()
            yield from read_value(source, out.arguments, stops, body)
        else:
            source.back_to(start)
        return True


@functools.cache
def _stops(syntax: Syntax) -> tuple[str, ...]:
    """Markers that end arguments whose brackets were never closed."""
    around = (*markers_in(syntax.tail + syntax.close + syntax.between), syntax.trigger)
    return tuple(marker for marker in around if len(marker) > 1)
