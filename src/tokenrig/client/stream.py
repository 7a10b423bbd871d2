"""A reply's events, for `for` and for `async for`."""

import asyncio
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Self

from tokenrig.client.backend import reply_memory
from tokenrig.client.loop import Call, Scope, check_may_wait, promise
from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Event, Usage
from tokenrig.engines.engine import EventStream


class Stream:
    """The request starts with the first read. Leaving a loop over it early cancels it, and so do
    `close`, the end of a `with` block, an interrupted read, and dropping it."""

    def __init__(self, scope: Scope, begin: Callable[[], Awaitable[EventStream]]) -> None:
        # Nothing on the loop refers to the stream, so that it can be collected while it runs.
        self._queue = queue = _EventQueue()
        self._call = Call(scope, functools.partial(queue.fill, begin))
        self._call.outcome.add_done_callback(lambda _: queue.wake())
        self._cancel = weakref.finalize(self, self._call.cancel)
        self._cancel.atexit = False
        # Whether the reader has had its last event, or its error.
        self._ended = False

    def close(self) -> None:
        self._cancel()

    def __next__(self) -> Event:
        try:
            while (arrival := self._awaited()) is not None:
                check_may_wait()
                arrival.result()
            return self._take(StopIteration)
        except BaseException:
            self.close()
            raise

    async def __anext__(self) -> Event:
        try:
            while (arrival := self._awaited()) is not None:
                await asyncio.wrap_future(arrival)
            return self._take(StopAsyncIteration)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> "_Iterator":
        return _Iterator(self)

    __aiter__ = __iter__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _awaited(self) -> Future[None] | None:
        """What to wait for, or None if an event or the stream's end is ready to be taken."""
        queue = self._queue
        if self._ended:
            return None
        if not self._cancel.alive:
            raise TokenrigError("The stream was left early, which cancelled it. Ask again.")
        if queue.events:
            return None
        self._call.start()
        # Set before looking, so that nothing can arrive unseen in between.
        arrival = queue.arrival = promise()
        return None if queue.events or self._call.outcome.done() else arrival

    def _take(self, end: type[Exception]) -> Event:
        if self._queue.events:
            event = self._queue.events.popleft()
            self._ended = isinstance(event, Usage)
            return event
        if not self._ended:
            self._ended = True
            self._call.outcome.result()
        raise end


class _Iterator:
    """Only the `for` statement refers to it, so leaving the loop frees it and ends the stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._begun = False

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Event:
        self._begun = True
        return next(self._stream)

    async def __anext__(self) -> Event:
        self._begun = True
        return await anext(self._stream)

    def __del__(self) -> None:
        if self._begun:
            self._stream.close()


class _EventQueue:
    """Filled on the library's thread, which never waits for the reader. What is unread counts
    as the request's memory, and the request fails if that runs out."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.arrival: Future[None] = promise()

    async def fill(self, begin: Callable[[], Awaitable[EventStream]]) -> None:
        # For each batch that is still charged: the count of events up to its end, and its charge.
        charges: deque[tuple[int, int]] = deque()
        delivered = 0
        with reply_memory() as memory, contextlib.closing(await begin()) as stream:
            async for events in stream:
                while charges and charges[0][0] <= delivered - len(self.events):
                    memory.give_back(charges.popleft()[1])
                delivered += len(events)
                charges.append((delivered, memory.take_reply(events)))
                self.events += events
                self.wake()

    def wake(self) -> None:
        if not (arrival := self.arrival).done():
            arrival.set_result(None)
