"""Lets requests into a program in order of arrival, while it has a slot and cache for them.

Inside the program, a queued request would run into its time limits. And when llama-server's cache
overflows, it fails every request that it is working on.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable


class Room:
    def __init__(self, slots: int, tokens: int | None) -> None:
        self._slots = slots
        self._tokens = tokens
        self.held = 0
        self._queue: dict[asyncio.Future[None], int] = {}
        self.running = 0

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def is_free_for(self, tokens: int) -> bool:
        return not self._queue and self._fits(tokens)

    @contextlib.asynccontextmanager
    async def place(self, tokens: int) -> AsyncIterator[Callable[[int], Awaitable[None]]]:
        """Gives a function that trades the place for one of another size, ahead of the queue.

        The old place is given up first, so that no two can wait for each other's.
        """
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()

        async def trade(wanted: int) -> None:
            nonlocal turn, tokens
            self._leave(turn, tokens)
            turn, tokens = loop.create_future(), wanted
            self._queue = {turn: tokens} | self._queue
            self._admit()
            await asyncio.shield(turn)

        self._queue[turn] = tokens
        self._admit()
        try:
            await asyncio.shield(turn)
            yield trade
        finally:
            self._leave(turn, tokens)
            self._admit()

    def _leave(self, turn: asyncio.Future[None], tokens: int) -> None:
        if self._queue.pop(turn, None) is None:
            self.running -= 1
            self.held -= tokens

    def _fits(self, tokens: int) -> bool:
        cached = self._tokens is None or self.held + tokens <= self._tokens
        return not self.running or (self.running < self._slots and cached)

    def _admit(self) -> None:
        while self._queue and self._fits(self._queue[turn := next(iter(self._queue))]):
            self.running += 1
            self.held += self._queue.pop(turn)
            turn.set_result(None)
