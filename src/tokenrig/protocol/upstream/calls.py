"""Assembles one choice's tool calls from the pieces in which servers stream them."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from tokenrig.core.events import Event, ToolCallArguments, ToolCallStart
from tokenrig.protocol.chunks import GivenToolCall, read_call
from tokenrig.protocol.upstream.failures import bad_reply


@dataclass
class _Call:
    id: str | None = None
    name: str = ""
    extra_content: Any = None
    # The remote's own fields for this call, apart from those in its `ToolCallStart`.
    own: dict[str, Any] = field(default_factory=dict)
    # The index that we gave it. None until its `ToolCallStart` has been emitted.
    number: int | None = None
    arguments: list[str] = field(default_factory=list)
    # How many pieces of the arguments have been emitted.
    given: int = 0

    def note(self, own: dict[str, Any]) -> None:
        self.own |= own
        if self.extra_content:
            self.own.pop("extra_content", None)

    def is_whole(self) -> bool:
        if not (self.arguments and self.arguments[-1].rstrip().endswith("}")):
            return False
        try:
            json.loads("".join(self.arguments))
        except (ValueError, RecursionError):
            return False
        return True


class ToolCallAssembler:
    """Servers leave out indexes and ids, use one index for every call, and repeat or split names.

    A call's start waits for its first arguments, since only then is its name known to be whole.
    """

    def __init__(self, choice: int) -> None:
        self._choice = choice
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._ids: dict[str, _Call] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    @property
    def own_fields(self) -> dict[str, dict[str, Any]]:
        """The remote's own fields of each call, by the id in the call's `ToolCallStart`."""
        return {id_: call.own for id_, call in self._ids.items() if call.own}

    def add(
        self, given: GivenToolCall, own: dict[str, Any], events: list[Event], *, whole: bool
    ) -> None:
        """Appends to `events` what this piece completes.

        `whole` means that the reply is not streamed, so that each entry is a call of its own.
        """
        part = read_call(0, given)
        if not (part.id or part.name or part.arguments):
            if known := self._by_index.get(given.index):
                known.note(own)
            return
        call = None if whole else self._continued(given.index, part.id, part.name)
        if call is not None and part.name == call.name and part.arguments and call.is_whole():
            if part.id and part.arguments == "".join(call.arguments):
                # Some servers end by sending the whole call again.
                call.note(own)
                return
            call = None if part.arguments.strip() else call
        if call is None:
            if self._calls:
                self._give(self._calls[-1], events)
            self._calls.append(call := _Call())
        self._by_index[given.index] = self._by_index[None] = call
        call.id = call.id or part.id
        if call.number is None:
            call.extra_content = call.extra_content or given.extra_content
        call.note(own)
        if call.number is None and part.name != call.name:
            call.name += part.name
        if part.arguments.strip() or (part.arguments and call.arguments):
            call.arguments.append(part.arguments)
        if call.arguments:
            self._give(call, events)

    def finish(self, events: list[Event]) -> None:
        for call in self._calls:
            if not call.name:
                raise bad_reply("The remote sent a tool call with no name.")
            call.arguments = call.arguments or ["{}"]
            self._give(call, events)

    def _continued(self, index: int | None, id_: str | None, name: str) -> _Call | None:
        call = self._by_index.get(index)
        if call is None:
            last = self._by_index.get(None)
            # Some servers raise the index for every piece, and not for every call.
            return last if last and not name and id_ in (None, "", last.id) else None
        if id_ and call.id and id_ != call.id:
            known = next((other for other in self._calls if other.id == id_), None)
            # Some servers make up a new id for every piece.
            return known or (None if name else call)
        if name and call.name and name != call.name:
            return call if call.number is None and index is not None else None
        return call

    def _give(self, call: _Call, events: list[Event]) -> None:
        if not call.name:
            return
        if call.number is None:
            call.number = len(self._ids)
            # A tool's result is matched to its call by the id, so a repeated id is replaced.
            fit = call.id if call.id not in self._ids else None
            id_ = fit or f"call_{secrets.token_hex(12)}"
            self._ids[id_] = call
            start = ToolCallStart(self._choice, call.number, id_, call.name, call.extra_content)
            events.append(start)
        for text in call.arguments[call.given :]:
            events.append(ToolCallArguments(self._choice, call.number, text))
        call.given = len(call.arguments)
