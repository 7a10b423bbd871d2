"""Passes one reply at a time to the run as it comes, for `--show`."""

import asyncio
from collections.abc import Callable

from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.sender.connection import Connection
from tokenrig.loadtest.sender.messages import Echo

# Looking now and then leaves the reads themselves as they are.
_LOOK_S = 0.04


class Echoer:
    def __init__(self, tell: Callable[[Echo], None]) -> None:
        self._tell = tell
        self._watched: Connection | None = None
        self._told = 0

    def began(self, connection: Connection) -> None:
        if self._watched is None:
            self._watched, self._told = connection, 0
            self._look(connection)

    def ended(self, connection: Connection, exchange: Exchange) -> None:
        if connection is self._watched:
            self._watched = None
            self._timer.cancel()
            self._tell(Echo(exchange.body[self._told :], last=True))

    def _look(self, connection: Connection) -> None:
        if data := connection.received(self._told):
            self._told += len(data)
            self._tell(Echo(data, last=False))
        self._timer = asyncio.get_running_loop().call_later(_LOOK_S, self._look, connection)
