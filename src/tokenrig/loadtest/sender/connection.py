"""An HTTP connection that writes prepared bytes and timestamps each read.

Chunks are not parsed here. This also limits the open files and the memory that one sender's
connections use together.
"""

import asyncio
import re
import resource
import sys
from array import array
from bisect import bisect_right
from time import monotonic_ns
from typing import NamedTuple, Protocol, cast

import httptools

from tokenrig.config.values import shown_size
from tokenrig.loadtest.exchange import SECOND, Exchange, Fault
from tokenrig.loadtest.sender.kernel_timestamps import TimestampingReader

# The event loop, the spool, the resolver, certificates and late imports need files as well. Some
# of those report a lack of them as if the server were at fault.
_SPARE_FILES = 48

MAX_REPLY_BYTES = 256 * 2**20
# How much is kept of a reply that is cut off for its size. Keeping all of it would overload the
# recorder and the disk.
_KEPT_BYTES = 2**20
_STAMP_BYTES = 16
# How long a stream may stay open after its last event.
_LINGER_S = 1.0
_LAST_EVENT = re.compile(rb'[\r\n]data: ?(\[DONE\]|\{\s*"type": ?"message_stop"\s*\})\s')
# The last event of the Responses API repeats the whole reply, so its type is far from the end.
_LAST_RESPONSE = re.compile(rb'"type": ?"response\.(completed|incomplete|failed)"')
_LONGEST_EVENT_BYTES = 2**20
_TAIL_BYTES = 1024


class Holder(Protocol):
    @property
    def held_bytes(self) -> int: ...

    def cut_off(self, fault: Fault) -> None:
        """Ends the connection's request, and frees the memory that it held."""


class Resources:
    def __init__(self, reply_bytes: int = sys.maxsize) -> None:
        self.file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.reply_bytes = reply_bytes
        # Each connection adds the bytes that it reads, and subtracts them when its reply ends.
        self.held_bytes = 0
        # The connections that are open or being opened.
        self.connections: set[Holder] = set()

    @property
    def has_room_to_connect(self) -> bool:
        most = max(1, self.file_limit - _SPARE_FILES)
        return self.file_limit == resource.RLIM_INFINITY or len(self.connections) < most

    def make_room(self) -> None:
        # This is deferred, since the caller may be iterating over the connections that have data.
        asyncio.get_running_loop().call_soon(self._cut_off_the_largest)

    def _cut_off_the_largest(self) -> None:
        while self.held_bytes > self.reply_bytes:
            largest = max(self.connections, key=lambda connection: connection.held_bytes)
            detail = (
                f"A sender's replies in flight passed its {shown_size(self.reply_bytes)} of "
                f"memory, so the largest was cut off at {shown_size(largest.held_bytes)}."
            )
            largest.cut_off(Fault("client_resources", detail))


class Timeouts(NamedTuple):
    total_s: float = 600
    idle_s: float = 120


class _Response:
    """Receives the HTTP parser's callbacks for one reply."""

    __slots__ = (
        *("status", "headers", "body", "stamps", "heard", "size", "complete", "keep_alive"),
        *("done", "on_body", "parser"),
    )

    def __init__(self) -> None:
        self.heard = 0
        self.status: int | None = None
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.stamps = array("q")
        # The bytes read so far, plus those of their timestamps.
        self.size = 0
        # Whether the last check found the stream's final event, and whether the HTTP message ended.
        self.done = self.complete = False
        self.keep_alive = False
        # This is the only callback that runs for every chunk, so it is a C method and not Python
        # code.
        self.on_body = self.body.extend
        self.parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self.parser.get_status_code()
        if status < 200:
            self.headers.clear()
        else:
            self.status, self.keep_alive = status, self.parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = self.status is not None

    def keep_only_the_start(self) -> None:
        reads = bisect_right(
            range(1, len(self.stamps), 2), _KEPT_BYTES, key=self.stamps.__getitem__
        )
        del self.stamps[2 * min(reads, _KEPT_BYTES // _STAMP_BYTES) :]
        del self.body[self.stamps[-1] if self.stamps else 0 :]

    @property
    def ends_at_close(self) -> bool:
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        return self.status is not None and not framed


def _has_last_event(body: bytearray) -> bool:
    if _LAST_EVENT.search(body[-_TAIL_BYTES:] + b"\n"):
        return True
    if not body.endswith((b"\n\n", b"\n\r\n")):
        return False
    last = body.rfind(b"\ndata:", -_LONGEST_EVENT_BYTES)
    return last >= 0 and _LAST_RESPONSE.search(body, last) is not None


class Connection(asyncio.Protocol):
    """Carries one request at a time."""

    def __init__(self, timeouts: Timeouts, resources: Resources | None = None) -> None:
        self.is_open = False
        # Set by the code that opened the connection, and reported with its first request.
        self.connect_ns: int | None = None
        self._timeouts = timeouts
        self._resources = resources or Resources()
        self._loop = asyncio.get_running_loop()
        self._response: _Response | None = None
        self._stamper: TimestampingReader | None = None

    def read_by(self, stamper: TimestampingReader) -> None:
        self._give_up_reading = stamper.take_over(self._transport, self)
        self._stamper = stamper

    def send(self, request: bytes) -> asyncio.Future[None]:
        """The returned future is done when the exchange has ended, whether or not it succeeded."""
        self._done: asyncio.Future[None] = self._loop.create_future()
        self._response = _Response()
        self._watch(min(self._timeouts.total_s, self._timeouts.idle_s))
        if self._stamper:
            self._stamper.request_began()
        self._started = self._response.heard = monotonic_ns()
        self._transport.write(request)
        return self._done

    def take_exchange(self) -> Exchange:
        """Call this once for each `send`. A request that is still in flight is cancelled."""
        if self._response is not None:
            self.close()
        exchange = self._exchange
        del self._exchange
        return exchange

    @property
    def received_bytes(self) -> int:
        return len(self._response.body) if self._response else 0

    def received(self, start: int, end: int | None = None) -> bytes:
        """The body of the reply in flight, from `start` on."""
        return bytes(self._response.body[start:end]) if self._response else b""

    def close(self) -> None:
        self._end(monotonic_ns(), Fault("cancelled", "The run was stopped, or left this level."))

    @property
    def held_bytes(self) -> int:
        return self._response.size if self._response else 0

    def cut_off(self, fault: Fault) -> None:
        if self._response:
            self._response.keep_only_the_start()
        self._end(monotonic_ns(), fault)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.is_open = True

    def data_received(self, data: bytes) -> None:
        self.receive(data, monotonic_ns())

    def receive(self, data: bytes, now: int) -> None:
        response = self._response
        if response is None:
            # Data came with no request in flight, such as a 408 before an idle connection is
            # dropped.
            self.close()
            return
        if now < response.heard:
            # Time went backwards, because the clock was set or a packet overtook another.
            now = monotonic_ns()
        response.heard, fault = now, None
        try:
            response.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            fault = Fault("malformed_reply", f"The reply is not valid HTTP: {error}.")
        response.stamps.append(now)
        response.stamps.append(len(response.body))
        size, resources = len(data) + _STAMP_BYTES, self._resources
        response.size += size
        resources.held_bytes += size
        if response.complete:
            self._end(now, None, keep=response.keep_alive and fault is None)
        elif fault:
            self._end(now, fault)
        elif response.size > MAX_REPLY_BYTES:
            self.cut_off(Fault("reply_too_large", f"It passed {MAX_REPLY_BYTES >> 20} MiB."))
        elif resources.held_bytes > resources.reply_bytes:
            resources.make_room()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        response, fault = self._response, None
        if response and (exc or not response.ends_at_close):
            when = "in the middle of its reply" if response.size else "without replying"
            fault = Fault("closed_early", f"The server closed the connection {when}.")
        self._end(monotonic_ns(), fault)

    def _watch(self, wait_s: float) -> None:
        # A periodic check costs far less than a timer that is reset at each read.
        self._timer = self._loop.call_later(min(max(wait_s, 0.001), _LINGER_S), self._check)

    def _check(self) -> None:
        response, now = self._response, monotonic_ns()
        assert response is not None
        heard = response.heard
        total_s, idle_s = self._timeouts.total_s, self._timeouts.idle_s
        silent_s = (now - heard) / SECOND
        left_s = total_s - (now - self._started) / SECOND
        done = _has_last_event(response.body)
        lingered, response.done = response.done, done
        if lingered or (done and silent_s >= _LINGER_S):
            self._end(heard, None)
        elif left_s <= 0:
            self._end(now, Fault("timeout", f"No whole reply within {total_s:g} s (--timeout)."))
        elif silent_s >= idle_s:
            self._end(now, Fault("stalled", f"Nothing came for {idle_s:g} s (--idle-timeout)."))
        else:
            self._watch(min(left_s, idle_s - silent_s))

    def _end(self, now: int, fault: Fault | None, *, keep: bool = False) -> None:
        if self.is_open and not keep:
            self.is_open = False
            self._resources.connections.discard(self)
            if self._stamper:
                self._give_up_reading()
                del self._give_up_reading
            self._transport.abort()
        response, self._response = self._response, None
        if response is None:
            return
        self._timer.cancel()
        self._resources.held_bytes -= response.size
        if self._stamper:
            self._stamper.request_ended()
        # Breaks a cycle: the garbage collector is off while measuring.
        del response.parser
        connect, self.connect_ns = self.connect_ns, None
        body, stamps = bytes(response.body), response.stamps.tobytes()
        self._exchange: Exchange = Exchange(
            self._started, now, connect, response.status, response.headers, body, stamps, fault
        )
        if not self._done.cancelled():
            self._done.set_result(None)
