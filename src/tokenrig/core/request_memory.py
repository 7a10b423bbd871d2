"""Limits the estimated memory that requests hold in bodies, choices and unread replies.

A request may grow only while it holds no more than remains free for the others. So large requests
are refused first, and no number of them can keep a small one out.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass

import msgspec

from tokenrig.core.errors import Overloaded, TooLarge
from tokenrig.core.events import Event, Extras, Logprobs, Reasoning, Text, ToolCallArguments

# These estimates count an event twice: as an object, and in its encoded form.
_EVENT_BYTES, _LOGPROB_BYTES = 200, 400
_TEXTS = (Text, Reasoning, ToolCallArguments)


@dataclass
class MemoryPool:
    size: int
    used: int = 0
    # The setting that makes the pool larger. The library has none: its pool is sized from the
    # machine's memory.
    setting: str | None = "request_memory under [limits]"

    def advise(self, remedy: str) -> str:
        return f"{remedy}, or raise {self.setting}." if self.setting else f"{remedy}."


class RequestMemory:
    """One request's share of a pool. Without a pool, or after `close`, it counts nothing."""

    def __init__(self, pool: MemoryPool | None = None) -> None:
        self._pool = pool
        self._held = 0

    def check(self, size: int, remedy: str) -> None:
        """Raises if `size` more would be too much even on an idle server."""
        if self._pool is not None and 2 * (self._held + size) > self._pool.size:
            raise TooLarge(
                f"This request needs more than the {self._pool.size // 2} bytes of memory that one "
                f"may have. {self._pool.advise(remedy)}"
            )

    def take(self, size: int, remedy: str) -> None:
        if (pool := self._pool) is None:
            return
        if self._held + size > pool.size - pool.used - size:
            self.check(size, remedy)
            raise Overloaded(
                "The other requests leave too little memory for this one. "
                + pool.advise("Try again shortly")
            )
        self._held += size
        pool.used += size

    def take_reply(self, events: Iterable[Event]) -> int:
        """Reserves memory for the events, and returns the number of bytes reserved."""
        size = sum(map(_weight, events))
        self.take(size, "Ask for fewer choices, tokens or logprobs, read them as a stream")
        return size

    def give_back(self, size: int) -> None:
        if self._pool is not None:
            self._held -= size
            self._pool.used -= size

    def close(self) -> None:
        self.give_back(self._held)
        self._pool = None


# The memory account of the current task's request, in a server or in the library.
CURRENT = ContextVar("allowance", default=RequestMemory())  # noqa: B039 (it has no pool, so no state)


def _weight(event: Event) -> int:
    if isinstance(event, _TEXTS):
        return _EVENT_BYTES + 3 * len(event.text)
    if isinstance(event, Extras):
        return _EVENT_BYTES + 3 * len(msgspec.json.encode(event))
    return token_weight(len(event.top)) if isinstance(event, Logprobs) else _EVENT_BYTES


def token_weight(top_logprobs: int) -> int:
    return _EVENT_BYTES + _LOGPROB_BYTES * (1 + top_logprobs)
