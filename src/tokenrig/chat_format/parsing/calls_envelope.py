"""A call that is one object: {"name": ..., "arguments": ...}, with its keys in any order."""

import json

from tokenrig.chat_format.parsing.event_builder import Transcript
from tokenrig.chat_format.parsing.literals import JSON, read_string, read_value
from tokenrig.chat_format.parsing.markup import Names, read_or_leave, read_pattern
from tokenrig.chat_format.parsing.text_stream import Sink, Source, Waits, drop

_ARGUMENTS = ("arguments", "parameters")
_QUOTES = ('"', "'")
_KEYS = tuple(f"{q}{key}{q}" for key in ("name", *_ARGUMENTS, "id", "type") for q in _QUOTES)


def read_envelope(
    source: Source, names: Names, out: Transcript, stops: tuple[str, ...]
) -> Waits[bool]:
    """False, with nothing given out, if it fails before its name is complete."""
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


def _key(source: Source, separator: str) -> Waits[str | None]:
    if (yield from read_pattern(source, (separator,))) is None:
        return None
    yield from source.spaces()
    key = yield from source.takes(*_KEYS)
    return key[1:-1] if key and (yield from read_pattern(source, (":",))) is not None else None


def _member(source: Source, emit: Sink, stops: tuple[str, ...]) -> Waits[None]:
    """Some models write the arguments' JSON inside a string, and null for none."""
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


def _stray(source: Source, text: Sink, stops: tuple[str, ...]) -> Waits[bool]:
    """A member that has no place in a call becomes text, unless the limit cut its key off."""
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
