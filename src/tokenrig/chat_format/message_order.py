"""Rearranges messages for templates that refuse, or drop, some orders of roles."""

import re
from collections.abc import Callable, Sequence
from itertools import islice, pairwise, takewhile
from typing import Any

from msgspec.structs import replace

from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Message

Messages = Sequence[Message]
_Parts = tuple[dict[str, Any], ...]
INSTRUCTING = ("system", "developer")
# Stands for a turn that a template insists on. Some refuse an empty one.
_NO_WORDS = "..."
_TAG = re.compile("probe[0-9]+x")
_USUAL = {
    *(("start", "user"), ("user", "assistant"), ("user", "calls"), ("assistant", "user")),
    *(("calls", "tool"), ("tool", "tool"), ("tool", "assistant"), ("tool", "calls")),
}


def joined(first: Message, second: Message, gap: str = "\n\n") -> Message:
    """One message in the role of the first."""
    return _all_joined([first, second], gap)


def _all_joined(messages: Messages, gap: str = "\n\n") -> Message:
    """Joining a long run two at a time would take quadratic time."""
    if len(messages) == 1:
        return messages[0]
    said = [message for message in messages if message.content or message.parts]
    parts: _Parts = ()
    if any(message.parts for message in said):
        spaced = (one for message in said for one in (Message("user", gap), message))
        parts = tuple(part for message in islice(spaced, 1, None) for part in _parts(message))
    thoughts = filter(None, (message.reasoning_content for message in messages))
    return replace(
        messages[0],
        content=gap.join(message.content for message in said),
        name=next(filter(None, (message.name for message in messages)), None),
        reasoning_content="\n\n".join(thoughts) or None,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
        parts=parts,
    )


def _parts(message: Message) -> _Parts:
    return message.parts or (({"type": "text", "text": message.content},) * bool(message.content))


def instructed(messages: Messages, text: str) -> list[Message]:
    """With `text` at the end of the opening system message, which is made if there is none."""
    if not text:
        return list(messages)
    if messages and messages[0].role in INSTRUCTING:
        return [joined(messages[0], Message("system", text)), *messages[1:]]
    return [Message("system", text), *messages]


def is_usual(messages: Messages) -> bool:
    """Whether the user and the assistant simply take turns, as every template allows."""
    roles = ("calls" if message.tool_calls else message.role for message in messages)
    return all(pair in _USUAL for pair in pairwise(("start", *roles)))


def folds_needed(messages: Messages, render: Callable[[Messages], str]) -> int:
    """The fewest folds after which the template takes the messages, and shows as many as it can.

    Some templates leave out or rewrite a message in any order. If it takes none, the answer is 0.
    """
    tags = {place: f"probe{place}x" for place, message in enumerate(messages) if message.content}
    tagged = [replace(m, content=tags.get(place, ""), parts=()) for place, m in enumerate(messages)]
    best, most_shown = 0, -1
    for count in range(len(_FOLDS) + 1):
        try:
            shown = len(
                set(tags.values()).intersection(_TAG.findall(render(folded(tagged, count))))
            )
        except InvalidInput:
            continue
        if shown > most_shown:
            best, most_shown = count, shown
        if shown == len(tags):
            break
    return best


def folded(messages: Messages, count: int) -> Messages:
    for fold in _FOLDS[:count]:
        messages = fold(messages)
    return messages


def _without_developer(messages: Messages) -> Messages:
    return [replace(m, role="system") if m.role == "developer" else m for m in messages]


def _one_opening(messages: Messages) -> Messages:
    opening = list(takewhile(lambda message: message.role == "system", messages))
    return [_all_joined(opening), *messages[len(opening) :]] if opening else messages


def _no_late_system(messages: Messages) -> Messages:
    """It stays in its place, so that what came before it stays cached."""
    return [*messages[:1], *_no_system(messages[1:])]


def _no_system(messages: Messages) -> Messages:
    turns: list[list[Message]] = []
    joins = False
    for message in messages:
        instructs = message.role == "system"
        message = replace(message, role="user") if instructs else message
        if turns and turns[-1][0].role == message.role == "user" and (joins or instructs):
            turns[-1].append(message)
        else:
            turns.append([message])
        joins = instructs
    return list(map(_all_joined, turns))


def _alternating(messages: Messages) -> Messages:
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else Message("system", "")
        if last.role == message.role != "tool" and turns and not last.tool_calls:
            turns[-1].append(message)
            continue
        if (last.role, message.role) == ("system", "assistant"):
            turns.append([Message("user", _NO_WORDS)])
        elif message.role == "user" and (last.role == "tool" or last.tool_calls):
            turns.append([Message("assistant", _NO_WORDS)])
        turns.append([message])
    if turns and turns[-1][0].role == "system":
        turns.append([Message("user", _NO_WORDS)])
    return list(map(_all_joined, turns))


_FOLDS = (_without_developer, _one_opening, _no_late_system, _alternating, _no_system)
