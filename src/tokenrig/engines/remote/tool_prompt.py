"""Tools over a plain chat endpoint: described in the prompt, and read out of the reply's text."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import msgspec

from tokenrig.chat_format.expected_reply import Expected, expect
from tokenrig.chat_format.message_order import instructed
from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.chat_format.tool_formats.syntax import Format
from tokenrig.chat_format.tool_prompt import describe_response_format, with_tool_prompt
from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import (
    Event,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
    Usage,
)
from tokenrig.core.requests import Conversation, Generation, Message
from tokenrig.engines.engine import EventStream
from tokenrig.engines.stream import head_of
from tokenrig.protocol.upstream.reader import WHOLE_REASONS

log = logging.getLogger("tokenrig")

_Written = Text | Reasoning | ToolCallArguments
_CALLED = ("tool_calls", "function_call")


class ToolPrompter:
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
        messages = with_tool_prompt(messages, self._format, request)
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
        """Moves each message's unknown fields to its new index.

        Those of tools, calls and results are lost, since these have become text.
        """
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
    """Whether the request turns reasoning off, so that the prompt no longer opens it."""
    switches = [chat.template_options.get(name) for name in ("enable_thinking", "thinking")]
    return False in switches or (request.reasoning_effort == "none" and True not in switches)


def _places(before: Sequence[Message], after: Sequence[Message]) -> dict[int, int]:
    """Maps each message's old index to its new one, where that can be told."""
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


class ParsedStream:
    """Parses calls and reasoning out of a remote's text.

    What the server has itself marked as reasoning, a call or a refusal is passed through. The
    server must not be sent `stops`. Once they have ended every choice the stream is closed, and the
    `Usage` is empty unless the server's has come.
    """

    def __init__(
        self, stream: EventStream, expected: Expected, choices: int, stops: Sequence[str] = ()
    ) -> None:
        self._stream = stream
        self.head = head_of(stream)
        self._open = {index: _Choice(index, expected, stops) for index in range(choices)}
        self._stopped = False
        self._complete = False
        self._error: TokenrigError | None = None

    def __aiter__(self) -> "ParsedStream":
        return self

    async def __anext__(self) -> list[Event]:
        while self._error is None:
            if self._complete:
                raise StopAsyncIteration
            try:
                events = self._read(await anext(self._stream))
            except TokenrigError as error:
                self._error = error
                events = [event for choice in self._open.values() for event in choice.held()]
            if events:
                return events
        raise self._error

    def close(self) -> None:
        self._stream.close()

    def _read(self, given: list[Event]) -> list[Event]:
        events: list[Event] = []
        for event in given:
            if isinstance(event, Usage):
                self._complete = True
                events.append(event)
            elif (choice := self._open.get(event.choice)) is not None:
                events += choice.read(event)
                if choice.stopped:
                    self._stopped = True
                    events = [e for e in events if not choice.is_past_its_stop(e)]
                if choice.stopped or isinstance(event, Finish):
                    del self._open[event.choice]
        if self._stopped and not (self._open or self._complete):
            self._complete = True
            self._stream.close()
            events.append(Usage())
        return events


class _Choice:
    def __init__(self, index: int, expected: Expected, stops: Sequence[str]) -> None:
        self._index = index
        self._expected = expected
        self._stops = stops
        self._parser = ReplyParser(index, expected, stops)
        self._has_text = self._has_logprobs = False
        self._characters = 0
        # Our number for each call, by whether it was parsed here and its number there.
        self._numbers: dict[tuple[bool, int], int] = {}
        self._ids: set[str] = set()

    @property
    def stopped(self) -> bool:
        return self._parser.stopped

    def read(self, event: Event) -> list[Event]:
        if isinstance(event, Finish):
            return self._finish(event)
        if isinstance(event, Text) and not event.refusal:
            return self._text(event.text)
        if isinstance(event, Logprobs):
            self._has_logprobs = True
        elif isinstance(event, Reasoning):
            self._characters += len(event.text)
            if self._expected.opened and not self._has_text:
                # The server has taken the reasoning out, so the text begins after it.
                self._expected = replace(self._expected, opened=None)
                self._parser = ReplyParser(self._index, self._expected, self._stops)
        return list(self._numbered([event], parsed=False))

    def held(self) -> list[Event]:
        return self._finish(Finish(self._index, "error"))[:-1]

    def is_past_its_stop(self, event: Event) -> bool:
        """Whether it is a logprob after the stop string. An unstreamed reply sends those early."""
        if not isinstance(event, Logprobs):
            return False
        return event.choice == self._index and event.offset >= self._characters

    def _text(self, text: str) -> list[Event]:
        self._has_text = True
        events: list[Event] = []
        # The logprobs must end where a stop string does, which may be anywhere in the text.
        for piece in text if self._stops and self._has_logprobs else (text,):
            self._characters += len(piece)
            events += self._numbered(self._parser.feed(piece), parsed=True)
            if self.stopped:
                return _joined(events) + self._finish(Finish(self._index, "stop"))
        return _joined(events)

    def _finish(self, given: Finish) -> list[Event]:
        whole = given.reason.lower() in WHOLE_REASONS
        *events, finish = self._parser.end("stop" if whole else given.reason, given.stop_reason)
        assert isinstance(finish, Finish)
        events = list(self._numbered(events, parsed=True))
        reason = given.reason
        if self._numbers and (whole or self.stopped):
            reason = "tool_calls"
        elif self.stopped or reason in _CALLED:
            reason = "stop"
        return [*events, Finish(self._index, reason, finish.stop_reason)]

    def _numbered(self, events: list[Event], *, parsed: bool) -> Iterator[Event]:
        for event in events:
            if isinstance(event, ToolCallStart):
                if self._expected.single and self._numbers:
                    continue
                number = self._numbers[parsed, event.index] = len(self._numbers)
                id_ = f"call_{secrets.token_hex(12)}" if event.id in self._ids else event.id
                self._ids.add(id_)
                yield msgspec.structs.replace(event, index=number, id=id_)
            elif not isinstance(event, ToolCallArguments):
                yield event
            elif (key := (parsed, event.index)) in self._numbers:
                yield ToolCallArguments(self._index, self._numbers[key], event.text)


def _joined(events: list[Event]) -> list[Event]:
    """Merges neighbouring events of one kind, so that one piece of text stays one piece."""
    if len(events) < 2:
        return events
    joined: list[Event] = []
    for _, group in groupby(events, lambda e: (type(e), getattr(e, "index", None))):
        first, *rest = run = list(group)
        if rest and isinstance(first, _Written):
            text = "".join(event.text for event in run if isinstance(event, _Written))
            run = [msgspec.structs.replace(first, text=text)]
        joined += run
    return joined
