"""Earlier calls and their results, read out of a conversation."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenrig.chat_format.special_token_marks import MARK
from tokenrig.core.requests import Message, ToolCall

_DEEPEST = 64
# JSON can spell half a character, which no tokenizer takes.
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Exchange(NamedTuple):
    """A message, and if it holds calls their results: in call order, and named after them.

    A result that answers no call is an exchange of its own.
    """

    message: Message
    results: tuple[Message, ...] = ()


def exchanges(messages: Sequence[Message]) -> Iterator[Exchange]:
    at = 0
    while at < len(messages):
        message, first = messages[at], at + 1
        at = first
        while message.tool_calls and at < len(messages) and messages[at].role == "tool":
            at += 1
        results, strays = _matched(message.tool_calls, messages[first:at])
        yield Exchange(message, results)
        yield from map(Exchange, strays)


def _matched(
    calls: Sequence[ToolCall], given: Sequence[Message]
) -> tuple[tuple[Message, ...], list[Message]]:
    """By id. Results whose ids say nothing answer the remaining calls in order."""
    places: dict[str | None, list[int]] = {}
    for place in reversed(range(len(calls))):
        places.setdefault(calls[place].id, []).append(place)
    found: dict[int, Message] = {}
    unknown = []
    for result in given:
        if waiting := places.get(result.tool_call_id):
            found[waiting.pop()] = result
        else:
            unknown.append(result)
    unanswered = [place for place in range(len(calls)) if place not in found]
    found.update(zip(unanswered, unknown, strict=False))
    results = tuple(
        replace(found[place], name=calls[place].name, tool_call_id=calls[place].id)
        for place in sorted(found)
    )
    return results, unknown[len(unanswered) :]


def has_calls(messages: Sequence[Message]) -> bool:
    return any(message.tool_calls or message.role == "tool" for message in messages)


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """The call's arguments. Text that is no JSON object, as in a cut-off call, becomes one
    argument.
    """
    # Our own marks are half characters too, but never escaped ones.
    text = call.arguments
    value = _object(text.replace(MARK, ""))
    if value is None or not _sound(value, 0):
        return {"arguments": text}
    marked = _object(text) if MARK in text else value
    return {"arguments": text} if marked is None else marked


def _object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text.strip() or "null", strict=False)
        if isinstance(value, str):  # Some clients encode twice.
            value = json.loads(value.strip() or "null", strict=False)
    except (ValueError, RecursionError):
        return None
    return {} if value is None else value if isinstance(value, dict) else None


def _sound(value: object, depth: int) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return depth < _DEEPEST and all(_sound(item, depth + 1) for item in value)
    return not (isinstance(value, str) and _HALF_CHARACTER.search(value))
