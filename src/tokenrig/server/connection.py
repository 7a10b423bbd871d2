"""uvicorn's HTTP protocol, with limits on a connection's headers, pipelining and idle time.

These apply below the app: before a request is authenticated, and after its handler has returned.
"""

import asyncio
import fcntl
import socket
import struct
import termios
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tokenrig.core.errors import error_with_status
from tokenrig.core.limits import Limits
from tokenrig.protocol.errors import encode_error
from tokenrig.server.open_files import OpenFileWatch

# How often a connection is checked within `client_seconds`. Timeouts count these checks instead of
# the clock, so that a server that was suspended or busy doesn't drop its clients.
_CHECKS = 4
# The most pipelined requests on one connection. Each is parsed and kept in memory.
_MOST_PIPELINED = 128
_ACCEPTED_AT_ONCE = 64


class _NoUpgradeProtocol(HttpToolsProtocol):
    """Reads a request with an `Upgrade` header as if it had none.

    Clients that prefer HTTP/2 send one with their first POST, and httptools would skip its body.
    """

    def data_received(self, data: bytes) -> None:
        # With nothing to parse, this only notes that the connection is in use.
        super().data_received(b"")
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _feed(self, data: bytes) -> bytes:
        """Returns what must be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":
                raise httptools.HttpParserError from None
            lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""


def bounded_protocol(
    limits: Limits, listener: socket.socket, open_files: OpenFileWatch
) -> type["BoundedProtocol"]:
    shared = {"limits": limits, "listener": listener, "open_files": open_files}
    return type("Protocol", (BoundedProtocol,), shared)


class BoundedProtocol(_NoUpgradeProtocol):
    limits: ClassVar[Limits]
    listener: ClassVar[socket.socket]
    open_files: ClassVar[OpenFileWatch]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Bytes fed to the parser since its last event. It may be buffering all of them.
        self._buffered = 0
        self._idle_checks = self._stalled_checks = self._unsent = 0
        self._schedule_check()
        self._accept_others()

    def connection_lost(self, exc: Exception | None) -> None:
        self._check_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._buffered += len(data)
        super().data_received(data)
        if self._buffered > self.limits.header_bytes:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        self._buffered = self._idle_checks = 0
        size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
        if size > self.limits.header_bytes:
            self._refuse_headers()
        elif len(self.pipeline) >= _MOST_PIPELINED:
            self.transport.abort()
        else:
            return super().on_headers_complete()
        raise httptools.HttpParserError

    def on_body(self, body: bytes) -> None:
        self._buffered = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def resume_writing(self) -> None:
        self._stalled_checks = 0
        super().resume_writing()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _accept_others(self) -> None:
        """Accepts the other waiting connections, since libuv takes only one in each loop iteration.

        Many streams make the iterations long. A burst of clients would then wait seconds for their
        429s, and /health would wait behind them.
        """
        try:
            for _ in range(_ACCEPTED_AT_ONCE):
                task = self.loop.create_task(self._adopt(self.listener.accept()[0]))
                self.tasks.add(task)
                task.add_done_callback(self.tasks.discard)
        except OSError as error:
            # No connection or file descriptor is left, or the listener closed. libuv handles each.
            self.open_files.note(error)

    async def _adopt(self, accepted: socket.socket) -> None:
        protocol = type(self)(self.config, self.server_state, self.app_state, self.loop)
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self.loop.connect_accepted_socket(lambda: protocol, accepted)
        except OSError:
            accepted.close()

    def _schedule_check(self) -> None:
        self._check_timer = self.loop.call_later(self.limits.client_seconds / _CHECKS, self._check)

    def _check(self) -> None:
        self._schedule_check()
        if unsent := self.transport.get_write_buffer_size():
            unsent += self._held_by_kernel()
        self._stalled_checks = self._stalled_checks + 1 if 0 < unsent == self._unsent else 0
        self._unsent = unsent
        # Between requests, uvicorn's keep-alive timer applies until the first byte comes.
        attended = self._is_answering or self.timeout_keep_alive_task is not None
        self._idle_checks = 0 if attended else self._idle_checks + 1
        if self._stalled_checks >= _CHECKS:
            self.transport.abort()
        elif self._idle_checks > _CHECKS:
            self.transport.close()

    def _held_by_kernel(self) -> int:
        """The unsent bytes in the kernel's buffer, which show that a slow client is still reading.

        Linux may hold megabytes, and takes no more until a third of them are sent. Our own buffer
        doesn't shrink in that time.
        """
        try:
            descriptor = self.transport.get_extra_info("socket").fileno()
            return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])
        except (OSError, ValueError):
            return 0

    def _refuse_headers(self) -> None:
        if self._is_answering:
            self.transport.abort()
        if self.transport.is_closing():
            return
        message = (
            f"The address and headers are larger than {self.limits.header_bytes} bytes. Send "
            "less, or raise header_bytes under [limits]."
        )
        body = encode_error(error_with_status(431, message, code="request_too_large"))
        head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(STATUS_LINE[431] + head % len(body) + body)
        self.transport.close()
