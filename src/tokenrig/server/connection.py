"""What one connection may cost before any route or guard has seen it, and after they are done."""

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

# Looks at a connection in `client_seconds`. Time is counted in these, so that a server that was
# suspended or busy doesn't blame its clients.
_LOOKS = 4
# Requests sent ahead of their turn. Each is parsed and kept.
_MOST_PIPELINED = 128
_ACCEPTED_AT_ONCE = 64


class DecliningProtocol(HttpToolsProtocol):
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


class BoundedProtocol(DecliningProtocol):
    limits: ClassVar[Limits]
    listener: ClassVar[socket.socket]
    open_files: ClassVar[OpenFileWatch]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Bytes fed to the parser since it last got anywhere, all of which it may be keeping.
        self._kept = 0
        self._idle_looks = self._stalled_looks = self._unsent = 0
        self._look_later()
        self._accept_others()

    def connection_lost(self, exc: Exception | None) -> None:
        self._looking.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._kept += len(data)
        super().data_received(data)
        if self._kept > self.limits.header_bytes:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        self._kept = self._idle_looks = 0
        size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
        if size > self.limits.header_bytes:
            self._refuse_headers()
        elif len(self.pipeline) >= _MOST_PIPELINED:
            self.transport.abort()
        else:
            return super().on_headers_complete()
        raise httptools.HttpParserError

    def on_body(self, body: bytes) -> None:
        self._kept = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def resume_writing(self) -> None:
        self._stalled_looks = 0
        super().resume_writing()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _accept_others(self) -> None:
        """libuv accepts one connection in each turn of the loop. Where streams make the turns long,
        a crowd would wait seconds for its 429s, and /health behind it."""
        try:
            for _ in range(_ACCEPTED_AT_ONCE):
                task = self.loop.create_task(self._adopt(self.listener.accept()[0]))
                self.tasks.add(task)
                task.add_done_callback(self.tasks.discard)
        except OSError as error:
            # None is left, or no file is, or the listener has closed: libuv deals with each.
            self.open_files.note(error)

    async def _adopt(self, accepted: socket.socket) -> None:
        protocol = type(self)(self.config, self.server_state, self.app_state, self.loop)
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self.loop.connect_accepted_socket(lambda: protocol, accepted)
        except OSError:
            accepted.close()

    def _look_later(self) -> None:
        self._looking = self.loop.call_later(self.limits.client_seconds / _LOOKS, self._look)

    def _look(self) -> None:
        self._look_later()
        if unsent := self.transport.get_write_buffer_size():
            unsent += self._held_by_kernel()
        self._stalled_looks = self._stalled_looks + 1 if 0 < unsent == self._unsent else 0
        self._unsent = unsent
        # Between requests, uvicorn keeps the time until a byte comes.
        attended = self._is_answering or self.timeout_keep_alive_task is not None
        self._idle_looks = 0 if attended else self._idle_looks + 1
        if self._stalled_looks >= _LOOKS:
            self.transport.abort()
        elif self._idle_looks > _LOOKS:
            self.transport.close()

    def _held_by_kernel(self) -> int:
        """Linux may hold megabytes, and takes no more until a third has gone. So our own buffer
        stands still for long under a reader that is slow but steady."""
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
