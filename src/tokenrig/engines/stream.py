"""One request's events, between an engine and whoever reads them."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Event, Usage
from tokenrig.core.request_memory import CURRENT

# A reader that is behind catches up in reads of about this many events, so that others get turns.
_MOST_AT_ONCE = 1024


class Head(NamedTuple):
    """What is known of a reply before its first event."""

    # The prompt's count, with its cached tokens.
    input_tokens: int | None = None
    # The headers of a remote's reply that are passed on to our client.
    headers: Mapping[str, str] = {}
    # The request's `preferences` that were dropped, because the model lacks the feature.
    unmet: tuple[str, ...] = ()


def head_of(stream: object) -> Head:
    """A stream that knows something ahead of its events has it as `head`."""
    return getattr(stream, "head", None) or Head()


class BufferedStream:
    """Buffers events, so that a worker never waits for a slow reader.

    Unread events count against the request's memory limit, and the request fails if they exceed it.
    """

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        self._request_memory = CURRENT.get()
        # Each batch of events, with the bytes that were charged for it. A batch is never split.
        self._batches: deque[tuple[list[Event], int]] = deque()
        self._error: TokenrigError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self.head = Head()
        self.complete = False
        self._on_end: Callable[[], object] | None = None

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Called when the engine is done with the request, however much is still unread."""
        self._on_end = callback
        self._wake()

    def put(self, events: list[Event]) -> None:
        if self._error is not None:
            return
        try:
            # Nothing is counted while the reader keeps up, which saves time.
            size = self._request_memory.take_reply(events) if self._batches else 0
        except TokenrigError as error:
            self._request_memory.give_back(sum(size for _, size in self._batches))
            self._batches.clear()
            self.fail(error.with_traceback(None))
            self.close()
            return
        self._batches.append((events, size))
        self.complete = isinstance(events[-1], Usage)
        self._wake()

    def fail(self, error: TokenrigError) -> None:
        self._error = error
        self._wake()

    def close(self) -> None:
        # The callback's owner holds this stream, and the cycle would keep all that is unread.
        self._on_end = None
        self._cancel()

    def __aiter__(self) -> "BufferedStream":
        return self

    async def __anext__(self) -> list[Event]:
        while not self._batches:
            if self._error is not None:
                raise self._error
            if self.complete:
                raise StopAsyncIteration
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        events: list[Event] = []
        while self._batches and len(events) < _MOST_AT_ONCE:
            batch, size = self._batches.popleft()
            events += batch
            if size:
                self._request_memory.give_back(size)
        return events

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        if self._on_end is not None and (self.complete or self._error is not None):
            self._on_end()
