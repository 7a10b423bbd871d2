"""Rearranges messages for templates that refuse, or drop, some orders of roles."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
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
    gap = gap if all(message.content or message.parts for message in (first, second)) else ""
    parts: _Parts = ()
    if first.parts or second.parts:
        parts = (*_parts(first), *_parts(Message("user", gap)), *_parts(second))
    thoughts = filter(None, (first.reasoning_content, second.reasoning_content))
    return replace(
        first,
        content=first.content + gap + second.content,
        name=first.name or second.name,
        reasoning_content="\n\n".join(thoughts) or None,
        tool_calls=first.tool_calls + second.tool_calls,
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
    """The fewest folds after which every message shows in the prompt. None, if no number helps."""
    tags = {place: f"probe{place}x" for place, message in enumerate(messages) if message.content}
    tagged = [replace(m, content=tags.get(place, ""), parts=()) for place, m in enumerate(messages)]
    for count in range(len(_FOLDS) + 1):
        try:
            if set(_TAG.findall(render(folded(tagged, count)))) >= set(tags.values()):
                return count
        except InvalidInput:
            continue
    return 0


def folded(messages: Messages, count: int) -> Messages:
    for fold in _FOLDS[:count]:
        messages = fold(messages)
    return messages


def _without_developer(messages: Messages) -> Messages:
    return [replace(m, role="system") if m.role == "developer" else m for m in messages]


def _one_opening(messages: Messages) -> Messages:
    rest = list(messages)
    while len(rest) > 1 and rest[0].role == rest[1].role == "system":
        rest[:2] = [joined(rest[0], rest[1])]
    return rest


def _no_late_system(messages: Messages) -> Messages:
    """It stays in its place, so that what came before it stays cached."""
    return [*messages[:1], *_no_system(messages[1:])]


def _no_system(messages: Messages) -> Messages:
    done: list[Message] = []
    joins = False
    for message in messages:
        instructs = message.role == "system"
        message = replace(message, role="user") if instructs else message
        if done and done[-1].role == message.role == "user" and (joins or instructs):
            done[-1] = joined(done[-1], message)
        else:
            done.append(message)
        joins = instructs
    return done


def _alternating(messages: Messages) -> Messages:
    done: list[Message] = []
    for message in messages:
        last = done[-1].role if done else "system"
        if last == message.role != "tool" and done and not done[-1].tool_calls:
            done[-1] = joined(done[-1], message)
            continue
        if (last, message.role) == ("system", "assistant"):
            done.append(Message("user", _NO_WORDS))
        elif message.role == "user" and (last == "tool" or (done and done[-1].tool_calls)):
            done.append(Message("assistant", _NO_WORDS))
        done.append(message)
    if done and done[-1].role == "system":
        done.append(Message("user", _NO_WORDS))
    return done


_FOLDS = (_without_developer, _one_opening, _no_late_system, _alternating, _no_system)
