"""Opens connections, and decides which may carry another request."""

import asyncio
import errno
import os
import socket
import ssl
from time import monotonic_ns

from tokenrig.loadtest.connection import Connection
from tokenrig.loadtest.exchange import Exchange, Fault
from tokenrig.loadtest.plan import Timeouts
from tokenrig.wire.urls import ApiAddress

_CONNECT_S = 20.0
# Opening more at once would overflow a listen queue, and time our own queue as the server's.
_AT_ONCE = 32
_PROBATION_S = 0.025
_OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class Dialer:
    """Some servers promise keep-alive, then close after each stream. A request written at that
    moment is lost and can't be retried, so none is risked until one connection has stayed open.
    """

    def __init__(self, address: ApiAddress, timeouts: Timeouts) -> None:
        self._address = address
        self._timeouts = timeouts
        self._patience_s = min(_CONNECT_S, timeouts.total_s)
        self._tls = ssl.create_default_context() if address.scheme == "https" else None
        self._keeps_alive: bool | None = None
        self._on_probation: Connection | None = None

    async def open(self) -> Connection | Fault:
        host, port = self._address.host, self._address.port
        loop, began = asyncio.get_running_loop(), monotonic_ns()
        try:
            async with asyncio.timeout(self._patience_s):
                _, connection = await loop.create_connection(
                    lambda: Connection(self._timeouts), host, port, ssl=self._tls
                )
        except OSError as error:
            return self._explain(error)
        if not connection.is_open:
            return Fault("connect", f"{self._address.authority} closed the connection at once.")
        connection.connect_ns = monotonic_ns() - began
        return connection

    async def open_ahead(self, count: int, opened: list[Connection]) -> None:
        """Adds to `opened`, and gives up at the first failure, which a request will then meet."""
        places = iter(range(count))

        async def fill() -> None:
            for _ in places:
                if isinstance(connection := await self.open(), Fault):
                    return
                opened.append(connection)

        await asyncio.gather(*(fill() for _ in range(_AT_ONCE)))

    def keep(self, connection: Connection, exchange: Exchange) -> bool:
        """Whether the caller may use the connection again. If not, it is no longer the caller's."""
        if self._keeps_alive or not exchange.accepted or not connection.is_open:
            return connection.is_open
        if self._keeps_alive is None and self._on_probation is None:
            self._on_probation = connection
            # In two halves: after a blocked loop, a timer fires before a waiting close is read.
            later = asyncio.get_running_loop().call_later
            later(_PROBATION_S, later, _PROBATION_S, self._judge, connection)
        else:
            connection.close()
        return False

    def close(self) -> None:
        if self._on_probation:
            self._on_probation.close()

    def _judge(self, connection: Connection) -> None:
        self._keeps_alive = connection.is_open
        connection.close()

    def _explain(self, error: OSError) -> Fault:
        where = self._address.authority
        if isinstance(error, ssl.SSLCertVerificationError):
            return Fault("tls", f"{where}'s certificate is not trusted: {error.verify_message}.")
        if isinstance(error, ssl.SSLError):
            return Fault("tls", f"No TLS with {where}: {error.reason or error}.")
        if isinstance(error, socket.gaierror):
            reason = str(error.strerror)
        elif error.errno:
            reason = os.strerror(error.errno)
        elif isinstance(error, TimeoutError):
            reason = f"no answer within {self._patience_s:g} s"
        else:
            reason = str(error) or "it closed the connection"
        ours = error.errno in _OUR_OWN_LIMITS
        message = f"Cannot connect to {where}: {reason}."
        return Fault("client_resources" if ours else "connect", message)
