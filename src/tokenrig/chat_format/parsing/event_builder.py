"""Gathers what the readers find into events, and ends the text at a stop string."""

import functools
import secrets
import string
from collections.abc import Callable

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.stop_strings import StopStrings
from tokenrig.core.events import Event, Reasoning, Text, ToolCallArguments, ToolCallStart

_Make = Callable[[str], Event]


class EventBuilder:
    def __init__(self, choice: int, expected: Expected, stops: StopStrings) -> None:
        self._choice = choice
        self._expected = expected
        self._stops = stops
        self._as_text = functools.partial(Text, choice)
        self._as_reasoning = functools.partial(Reasoning, choice)
        # None while reading a call that will not be emitted.
        self._as_arguments: _Make | None = None
        self._has_arguments = False
        self._ids: set[str] = set()
        self._events: list[Event] = []
        # Consecutive pieces of the same kind are merged into one event.
        self._make: _Make = self._as_text
        self._pieces: list[str] = []
        self.has_text = False

    @property
    def called(self) -> bool:
        return bool(self._ids)

    @property
    def stop(self) -> str | None:
        return self._stops.matched

    def text(self, text: str) -> None:
        if text and self.stop is None:
            self.has_text = True
            self._add(self._as_text, self._stops.feed(text))

    def end_text(self) -> None:
        """Emits the text held back for stop strings, which never span reasoning or a call."""
        self._add(self._as_text, self._stops.flush())

    def reasoning(self, text: str) -> None:
        if self.stop is None:
            self._add(self._as_reasoning, text)

    def start_call(self, name: str, id: str | None = None) -> None:
        self._as_arguments, self._has_arguments = None, False
        if self.stop is not None or (self._expected.single and self.called):
            return
        self.end_text()
        self._flush()
        index, id = len(self._ids), self._new_id() if id is None or id in self._ids else id
        self._ids.add(id)
        self._events.append(ToolCallStart(self._choice, index, id, name))
        self._as_arguments = functools.partial(ToolCallArguments, self._choice, index)

    def arguments(self, text: str) -> None:
        if text and self._as_arguments is not None:
            self._has_arguments = True
            self._add(self._as_arguments, text)

    def end_call(self) -> None:
        if not self._has_arguments:
            self.arguments("{}")

    def take(self) -> list[Event]:
        self._flush()
        events, self._events = self._events, []
        return events

    def _add(self, make: _Make, text: str) -> None:
        if text:
            if make is not self._make:
                self._flush()
                self._make = make
            self._pieces.append(text)

    def _flush(self) -> None:
        if self._pieces:
            self._events.append(self._make("".join(self._pieces)))
            self._pieces.clear()

    def _new_id(self) -> str:
        if self._expected.format.short_ids:
            return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"
