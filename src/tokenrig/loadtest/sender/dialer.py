"""Opens connections, directly or through a proxy's tunnel, and pools those that can be reused."""

import asyncio
import errno
import os
import re
import socket
import ssl
import sys
from collections import deque
from collections.abc import MutableSequence
from time import monotonic_ns

from tokenrig.loadtest.exchange import Exchange, Fault
from tokenrig.loadtest.network import Route
from tokenrig.loadtest.sender.connection import Connection, Resources, Timeouts
from tokenrig.loadtest.sender.kernel_timestamps import TimestampingReader
from tokenrig.protocol.network import Proxy
from tokenrig.protocol.urls import ApiAddress

_LONGEST_ANSWER = 2**16
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")

_CONNECT_S = 20.0
# Opening more at once would overflow the server's listen queue, and the delay that we caused would
# be measured as the server's.
_MAX_CONCURRENT_CONNECTS = 32
_KEEP_ALIVE_CHECK_S = 0.025
_OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class _TunnelRefused(Exception):
    """Its message completes a sentence that begins "The proxy"."""


class _Handshake(asyncio.Protocol):
    def __init__(self) -> None:
        self.answer = b""
        self.ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.answer += data
        if b"\r\n\r\n" in self.answer or len(self.answer) > _LONGEST_ANSWER:
            self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


async def _open_tunnel(
    proxy: Proxy, target: ApiAddress, tls: ssl.SSLContext, protocol: asyncio.Protocol
) -> None:
    loop, hop = asyncio.get_running_loop(), proxy.address
    transport, handshake = await loop.create_connection(
        _Handshake, hop.host, hop.port, ssl=tls if hop.scheme == "https" else None
    )
    try:
        where = f"[{target.host}]" if ":" in target.host else target.host
        head = f"CONNECT {where}:{target.port} HTTP/1.1\r\nHost: {where}:{target.port}\r\n"
        login = f"Proxy-Authorization: {proxy.authorization}\r\n" if proxy.authorization else ""
        transport.write(f"{head}{login}\r\n".encode())
        await handshake.ended.wait()
        status = _STATUS.match(handshake.answer)
        if status is None:
            raise _TunnelRefused("gave no HTTP answer")
        if not status[1].startswith(b"2"):
            raise _TunnelRefused(f"answered {int(status[1])} when asked for {target.authority}")
        secured = await loop.start_tls(transport, protocol, tls, server_hostname=target.host)
    except BaseException:
        transport.abort()
        raise
    if secured is not None:
        protocol.connection_made(secured)


class Dialer:
    """Opens connections, and finds out whether the server really keeps them alive.

    Some servers promise keep-alive, then close after each stream. A request written at that moment
    is lost and can't be retried, so no connection is reused until one has stayed open.
    """

    def __init__(self, route: Route, timeouts: Timeouts, reply_bytes: int = sys.maxsize) -> None:
        """`reply_bytes` limits the total size of the replies in flight on all its connections."""
        self._resources = Resources(reply_bytes)
        self._route = route
        self._address = route.address
        # Where the socket is opened to: the proxy, or else the server.
        self._hop = route.proxy.address if route.proxy else route.address
        self._timeouts = timeouts
        self._connect_timeout_s = min(_CONNECT_S, timeouts.total_s)
        self._tls = route.tls_context()
        # TLS connections are read by the event loop, which can't give the kernel's timestamps.
        self._timestamping = (
            TimestampingReader() if sys.platform == "linux" and not self._tls else None
        )
        self._keeps_alive: bool | None = None
        self._watched: Connection | None = None

    async def open(self) -> Connection | Fault:
        resources = self._resources
        if not resources.has_room_to_connect:
            return Fault(
                "client_resources",
                f"The request was not sent: a sender has reached its limit of "
                f"{resources.file_limit:,} open files.",
            )
        connection = Connection(self._timeouts, resources)
        resources.connections.add(connection)
        try:
            return await self._open(connection)
        finally:
            if not connection.is_open:
                resources.connections.discard(connection)

    async def _open(self, connection: Connection) -> Connection | Fault:
        began = monotonic_ns()
        try:
            async with asyncio.timeout(self._connect_timeout_s):
                await self._connect(connection)
            if self._timestamping and connection.is_open:
                connection.read_by(self._timestamping)
        except _TunnelRefused as error:
            return Fault("proxy", f"The proxy {self._hop.authority} {error}.")
        except OSError as error:
            return self._explain(error)
        if not connection.is_open:
            return Fault("connect", f"{self._hop.authority} closed the connection at once.")
        connection.connect_ns = monotonic_ns() - began
        return connection

    async def open_ahead(self, count: int, opened: MutableSequence[Connection]) -> None:
        """Adds connections to `opened`, up to the first failure, which a request will report."""
        places = iter(range(count))

        async def fill() -> None:
            for _ in places:
                if isinstance(connection := await self.open(), Fault):
                    return
                opened.append(connection)

        await asyncio.gather(*(fill() for _ in range(_MAX_CONCURRENT_CONNECTS)))

    def keep(self, connection: Connection, exchange: Exchange) -> bool:
        """Whether the caller may reuse the connection. If not, the caller must leave it alone."""
        if self._keeps_alive or not exchange.accepted or not connection.is_open:
            return connection.is_open
        if self._keeps_alive is None and self._watched is None:
            self._watched = connection
            # The wait has two steps. After the loop was blocked, a single timer would fire before a
            # pending close had been read.
            later = asyncio.get_running_loop().call_later
            later(
                _KEEP_ALIVE_CHECK_S, later, _KEEP_ALIVE_CHECK_S, self._note_keep_alive, connection
            )
        else:
            connection.close()
        return False

    async def _connect(self, connection: Connection) -> None:
        hop, proxy, loop = self._hop, self._route.proxy, asyncio.get_running_loop()
        if proxy and self._tls and self._address.scheme == "https":
            await _open_tunnel(proxy, self._address, self._tls, connection)
        else:
            tls = self._tls if hop.scheme == "https" else None
            await loop.create_connection(lambda: connection, hop.host, hop.port, ssl=tls)

    def _note_keep_alive(self, connection: Connection) -> None:
        self._keeps_alive = connection.is_open
        connection.close()

    def _explain(self, error: OSError) -> Fault:
        where = self._address.authority
        # The resolver and the certificate check hide a lack of files behind errors of their own.
        error = _lack_of_files() or error
        if isinstance(error, ssl.SSLCertVerificationError):
            return Fault("tls", f"{where}'s certificate is not trusted: {error.verify_message}.")
        if isinstance(error, ssl.SSLError):
            return Fault("tls", f"No TLS with {where}: {error.reason or error}.")
        if isinstance(error, socket.gaierror):
            reason = str(error.strerror)
        elif error.errno:
            reason = os.strerror(error.errno)
        elif isinstance(error, TimeoutError):
            reason = f"no answer within {self._connect_timeout_s:g} s"
        else:
            reason = str(error) or "it closed the connection"
        if error.errno in _OUR_OWN_LIMITS:
            return Fault("client_resources", f"Cannot connect to {where}: {reason}.")
        if self._route.proxy:
            return Fault("proxy", f"Cannot connect by the proxy {self._hop.authority}: {reason}.")
        return Fault("connect", f"Cannot connect to {where}: {reason}.")


def _lack_of_files() -> OSError | None:
    try:
        socket.socket(socket.AF_UNIX).close()
    except OSError as error:
        return error if error.errno in _OUR_OWN_LIMITS else None
    return None


class Pool:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._used: list[Connection] = []
        self._fresh: deque[Connection] = deque()
        self._spare = 0
        self._opening: set[asyncio.Task[None]] = set()

    async def fill(self, count: int, *, keep_up: bool) -> None:
        """Opens connections in advance.

        With `keep_up`, those that are taken are replaced, so that no request waits for one.
        """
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
        # The most recently used connection is the least likely to be closed as idle while we write.
        # Unused ones are taken oldest first, which is the order in which a server with few threads
        # serves them.
        while self._used or self._fresh:
            connection = self._used.pop() if self._used else self._fresh.popleft()
            if connection.is_open:
                return connection
        return None

    async def _open_spare(self) -> None:
        if not isinstance(connection := await self._dialer.open(), Fault):
            self._fresh.append(connection)
