"""One client's connection: its requests in order, and the HTTP around each reply.

A request's clock starts when it is read. Time spent unread in a socket, behind the work on other
requests, would show in no statistic here and be blamed on the client.
"""

import asyncio
import os
import secrets
from collections import deque
from collections.abc import Callable, Mapping
from http import HTTPStatus
from time import monotonic
from typing import NamedTuple, Protocol, cast

import httptools
import msgspec

from tokenrig.core.errors import InvalidInput, TokenrigError, TooLarge
from tokenrig.core.limits import Limits
from tokenrig.protocol.anthropic.reply import MessagesError
from tokenrig.protocol.errors import encode_error

MOST_BODY_BYTES = Limits().body_bytes
MOST_HEAD_BYTES = 2**16

_TASKS_PER_TURN = 4

_LINGER_S = 5


class Request(NamedTuple):
    method: str
    target: str
    headers: dict[bytes, bytes]
    body: bytes
    # HTTP/1.0 has no chunks, so its streams end with the connection.
    chunks: bool
    keep_alive: bool


class Reader:
    """Parses requests into `ready`. An error comes last: nothing after it can be understood."""

    def __init__(self) -> None:
        self.ready: deque[Request | InvalidInput] = deque()
        self.awaits_continue = False
        self._failed = False
        self._parser = httptools.HttpRequestParser(self)
        self._head_bytes = 0
        self.on_message_begin()

    def feed(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            while data and not self._failed:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._fail(InvalidInput("This is not an HTTP/1.1 request. Use http://, without TLS."))
        if self._head_bytes > MOST_HEAD_BYTES:
            self._fail(TooLarge("The headers are larger than 64 KiB. Send fewer."))

    def on_message_begin(self) -> None:
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._check_size(int(self._headers.get(b"content-length", 0)))
        self.awaits_continue = self._headers.get(b"expect", b"").lower() == b"100-continue"

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        self._body += part
        self._check_size(len(self._body))

    def on_message_complete(self) -> None:
        self.awaits_continue = False
        parser = self._parser
        if self._failed or parser.should_upgrade():
            return
        method, target = parser.get_method().decode(), self._target.decode("latin-1")
        modern = parser.get_http_version() == "1.1"
        keep_alive = modern and parser.should_keep_alive()
        body = bytes(self._body)
        self._body.clear()
        self.ready.append(Request(method, target, self._headers, body, modern, keep_alive))

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again.

        Clients that prefer HTTP/2 offer an upgrade, and httptools would then skip the body.
        """
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self._headers.pop(b"upgrade", None) is None:
                raise httptools.HttpParserError from None
            lines = [b"%b %b HTTP/1.1" % (self._parser.get_method(), self._target)]
            lines += [b"%b: %b" % header for header in self._headers.items()]
            self._parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _check_size(self, size: int) -> None:
        if size > MOST_BODY_BYTES:
            self._body.clear()
            self._fail(TooLarge(f"The body is larger than {MOST_BODY_BYTES >> 20} MiB. Send less."))

    def _fail(self, error: InvalidInput) -> None:
        if not self._failed:
            self._failed = True
            self.ready.append(error)


class ParseQueue:
    """Parses a few requests in each turn of the loop, after new connections are accepted."""

    def __init__(self, patience_s: float) -> None:
        """`patience_s` is how long the work may give way to new connections."""
        self._patience_s = patience_s
        self._tasks: deque[tuple[float, Callable[[], None]]] = deque()
        self._accepting = False

    def note_connection(self) -> None:
        self._accepting = True

    def put(self, arrived: float, task: Callable[[], None]) -> None:
        if not self._tasks:
            asyncio.get_running_loop().call_soon(self._turn)
        self._tasks.append((arrived, task))

    def _turn(self) -> None:
        # The loop accepts one connection a turn, so more may be waiting.
        give_way = self._accepting and monotonic() - self._tasks[0][0] < self._patience_s
        self._accepting = False
        count = 0 if give_way else min(_TASKS_PER_TURN, len(self._tasks))
        tasks = [self._tasks.popleft()[1] for _ in range(count)]
        if self._tasks:
            asyncio.get_running_loop().call_soon(self._turn)
        for task in tasks:
            task()


# The last argument is when the request arrived.
Route = Callable[["Connection", Request, float], None]


class Pending(Protocol):
    """A reply that takes time."""

    def resume(self) -> None: ...

    def abandon(self) -> None: ...


class Connection(asyncio.Protocol):
    def __init__(self, route: Route, parse_queue: ParseQueue) -> None:
        self.pending: Pending | None = None
        # The client is not reading, and the socket is full.
        self.stalled = False
        self._route, self._parse_queue = route, parse_queue
        self._unread, self._read_at = b"", 0.0
        self._reader = Reader()
        self._request: Request | None = None
        self._last = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)
        self._fd: int = transport.get_extra_info("socket").fileno()
        self._parse_queue.note_connection()

    def data_received(self, data: bytes) -> None:
        if self._unread:
            self._parse()
        else:
            self._parse_queue.put(monotonic(), self._parse)
        self._unread, self._read_at = data, monotonic()

    def eof_received(self) -> None:
        self._parse()
        # Closing would wait for a stalled write, and the slot with it.
        self._abandon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()

    def pause_writing(self) -> None:
        self.stalled = True

    def resume_writing(self) -> None:
        self.stalled = False
        if self.pending is not None:
            self.pending.resume()
        asyncio.get_running_loop().call_soon(self._advance)

    def write(self, data: bytes) -> None:
        """Straight to the socket: the transport would delay writes and join them."""
        # Once it is closing, the descriptor may already be another client's.
        if self._transport.is_closing():
            return
        try:
            written = 0 if self.stalled else os.write(self._fd, data)
        except BlockingIOError:
            written = 0
        except OSError:
            self._transport.abort()
            return
        if written < len(data):
            self._transport.write(data[written:])

    def answer(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        framing = f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        head = self._head(status, framing, headers or {})
        self.write(head if self._request and self._request.method == "HEAD" else head + body)
        self._end_reply()

    def refuse(self, error: TokenrigError, headers: Mapping[str, str] | None = None) -> None:
        body = (
            msgspec.json.encode(MessagesError.of(error))
            if self.of_messages
            else encode_error(error)
        )
        self.answer(error.status, body, headers)

    def open_stream(self, headers: Mapping[str, str], events: bytes) -> None:
        framing = "content-type: text/event-stream\r\ncache-control: no-cache\r\n"
        head = self._head(200, framing + "transfer-encoding: chunked\r\n" * self._chunks, headers)
        self.write(head + self.frame(events) if events else head)

    def frame(self, events: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(events), events) if self._chunks else events

    def close_stream(self, events: bytes) -> None:
        self.write(self.frame(events) + self.frame(b""))
        self._end_reply()

    @property
    def of_messages(self) -> bool:
        """Whether the request being answered is in Anthropic's API."""
        return self._request is not None and self._request.target.startswith("/v1/messages")

    @property
    def _chunks(self) -> bool:
        return self._request is not None and self._request.chunks

    def _head(self, status: int, framing: str, headers: Mapping[str, str]) -> bytes:
        more = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        more += "connection: close\r\n" * self._last
        line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        named = "request-id" if self.of_messages else "x-request-id"
        return f"{line}{framing}{more}{named}: req_{secrets.token_hex(16)}\r\n\r\n".encode()

    def _parse(self) -> None:
        data, self._unread = self._unread, b""
        if data and not self._last:
            self._reader.feed(data)
            self._advance(self._read_at)

    def _advance(self, read_at: float | None = None) -> None:
        """Without `read_at`, a request that was sent ahead counts as arriving now."""
        reader = self._reader
        while not (self.pending or self.stalled or self._last or self._transport.is_closing()):
            if not reader.ready:
                if reader.awaits_continue:
                    reader.awaits_continue = False
                    self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                break
            request = reader.ready.popleft()
            if isinstance(request, Request):
                self._request, self._last = request._replace(body=b""), not request.keep_alive
                self._route(self, request, read_at or monotonic())
            else:
                self._request, self._last = None, True
                self.refuse(request)
        if self._transport.is_closing():
            return
        # Reading goes on during a reply, to see the client leave, unless it sends ahead.
        if reader.ready and not self._last:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def _end_reply(self) -> None:
        waited, self.pending = self.pending is not None, None
        if self._transport.is_closing():
            return
        if self._last:
            # Closing at once would reset a client that is still sending, before it read the reply.
            self._transport.write_eof()
            asyncio.get_running_loop().call_later(_LINGER_S, self._transport.close)
        elif waited and (self._reader.ready or self._reader.awaits_continue):
            asyncio.get_running_loop().call_soon(self._advance)

    def _abandon(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.abandon()
