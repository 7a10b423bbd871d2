"""The open connections that carry no request."""

import asyncio
from collections import deque

from tokenrig.loadtest.exchange import Exchange, Fault
from tokenrig.loadtest.sender.connection import Connection
from tokenrig.loadtest.sender.dialer import Dialer


class Pool:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._used: list[Connection] = []
        self._fresh: deque[Connection] = deque()
        self._spare = 0
        self._opening: set[asyncio.Task[None]] = set()

    async def fill(self, count: int, *, keep_up: bool) -> None:
        """With `keep_up`, those that are taken are replaced, so that no request waits for one."""
        self._spare = count if keep_up else 0
        await self._dialer.open_ahead(count, self._fresh)

    async def take(self) -> Connection | Fault:
        connection = self._take_idle()
        if len(self._used) + len(self._fresh) + len(self._opening) < self._spare:
            task = asyncio.create_task(self._open_spare())
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
        return connection or await self._dialer.open()

    def give_back(self, connection: Connection, exchange: Exchange) -> None:
        if self._dialer.keep(connection, exchange):
            self._used.append(connection)

    def close(self) -> None:
        for task in self._opening:
            task.cancel()
        for connection in (*self._used, *self._fresh):
            connection.close()

    def _take_idle(self) -> Connection | None:
        # The last used is the least likely to be closed for idleness as we write. Fresh ones go
        # in the order of opening, which is how a server with few threads takes them up.
        while self._used or self._fresh:
            connection = self._used.pop() if self._used else self._fresh.popleft()
            if connection.is_open:
                return connection
        return None

    async def _open_spare(self) -> None:
        if not isinstance(connection := await self._dialer.open(), Fault):
            self._fresh.append(connection)
