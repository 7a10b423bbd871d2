"""Tools over a plain chat endpoint: described in the prompt, and read out of the reply's text."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from tokenrig.chat_format.expected_reply import Expected, expect
from tokenrig.chat_format.message_order import instructed
from tokenrig.chat_format.tool_formats.syntax import Format
from tokenrig.chat_format.tool_prompt import describe_response_format, teach
from tokenrig.core.requests import Conversation, Generation, Message

log = logging.getLogger("tokenrig")


class Teacher:
    def __init__(self, name: str, format: Format, *, reasoning_opened: bool) -> None:
        self._name = name
        self._format = format
        self._reasoning_opened = reasoning_opened
        self._warned = False

    def plain(self, request: Generation, chat: Conversation) -> tuple[Generation, Expected]:
        """What the remote is sent, and what its reply may hold.

        The stop strings stay here, since the remote would match them in calls and reasoning too.
        """
        expected = expect(self._format, request, "", unasked=True)
        if self._reasoning_opened and not _thinking_is_off(request, chat):
            first, *others = self._format.thoughts
            opened = replace(first, other_closes=tuple(thought.close for thought in others))
            expected = replace(expected, opened=opened)
        messages, enforced = chat.messages, request.response_format
        if (expected.tools or expected.opened) and request.json_format():
            # The remote would enforce it from the first token, and leave no room for either.
            messages = tuple(instructed(messages, describe_response_format(request)))
            enforced = None
        messages = teach(messages, self._format, request)
        plain = msgspec.structs.replace(
            request,
            prompts=(msgspec.structs.replace(chat, messages=messages),),
            stop=(),
            tools=(),
            tool_choice=None,
            parallel_tool_calls=None,
            response_format=enforced,
            extra=self._extra(request.extra, chat.messages, messages),
        )
        return plain, expected

    def _extra(
        self, given: dict[str, Any], before: Sequence[Message], after: Sequence[Message]
    ) -> dict[str, Any]:
        """A message's unknown fields follow it. Tools, calls and results have become text."""
        extra = dict(given)
        lost = bool(extra.pop("tools", None))
        moved = {}
        places = _places(before, after) if "messages" in extra else {}
        for old, fields in extra.pop("messages", {}).items():
            if old in places:
                moved[places[old]] = {k: v for k, v in fields.items() if k != "tool_calls"}
            lost = lost or old not in places or "tool_calls" in fields
        if lost and not self._warned:
            self._warned = True
            log.warning(
                "%s has a tool_format, so unknown fields of tools, calls and the messages that "
                "are rewritten for it are not passed on.",
                self._name,
            )
        return extra | {"messages": moved} if moved else extra


def _thinking_is_off(request: Generation, chat: Conversation) -> bool:
    """A template that is told so closes the reasoning that it would have left open."""
    switches = [chat.template_options.get(name) for name in ("enable_thinking", "thinking")]
    return False in switches or (request.reasoning_effort == "none" and True not in switches)


def _places(before: Sequence[Message], after: Sequence[Message]) -> dict[int, int]:
    """Where each message is now, as far as that can be told."""
    places: dict[int, int] = {}
    for role in {message.role for message in before}:
        old = [i for i, message in enumerate(before) if message.role == role]
        new = [i for i, message in enumerate(after) if message.role == role]
        if len(old) == len(new):
            places |= zip(old, new, strict=True)
        else:
            untouched = {id(after[i]): i for i in new}
            places |= {i: untouched[id(before[i])] for i in old if id(before[i]) in untouched}
    return places
