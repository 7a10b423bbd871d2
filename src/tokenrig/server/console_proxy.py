"""The server's end of the console's process, which starts when it is first needed.

Pages read the database and compute statistics. In this process, that would pause every stream.
"""

import asyncio
import contextlib
import logging
import math
import os
import socket
import time
from typing import Any

import msgspec
from starlette.types import Message, Receive, Scope, Send

from tokenrig.core.errors import Unavailable, error_with_status
from tokenrig.process.affinity import exclude_core
from tokenrig.process.channel import FrameReader, frame
from tokenrig.process.spawn import describe_exit, spawn
from tokenrig.server.console_messages import Arrival, Logged, Setup, Started
from tokenrig.server.request_record import record_of
from tokenrig.store.store_probe import StoreStatus

log = logging.getLogger("tokenrig")

_ENTRY = "tokenrig.console.process:run"
_START_S = 120
_GRACE_S = 10

# After a failed start, requests get its error for this long before another start is tried.
_RETRY_AFTER_S = 3
_LONGEST_PAUSE_S = 300
_LOST = "The console ended while it answered. Try again; the server's log has the cause."


def unavailable(cause: str) -> Unavailable:
    return Unavailable(cause, code="console_unavailable")


class ConsoleChild:
    def __init__(self, setup: Setup) -> None:
        # Why it could not start.
        self.failure: str | None = None
        self.ended_at: float | None = None
        self._process, self._channel = spawn(_ENTRY, os.environ, own_session=True)
        # It would inherit this thread's narrowed cores, and hand them on to load tests.
        exclude_core(None, self._process.pid)
        self._channel.setblocking(False)
        self._settled, self._handing = asyncio.Event(), asyncio.Lock()
        self._closing = False
        self._life = asyncio.create_task(self._live(setup))

    async def connect(self) -> socket.socket:
        """Returns a socket for one request, once the console has started."""
        await self._settled.wait()
        if self.failure is not None:
            raise unavailable(self.failure)
        async with self._handing:
            ours, theirs = socket.socketpair()
            with theirs, contextlib.ExitStack() as undo:
                undo.callback(ours.close)
                # The loop waits on this socket for reading, and it is full only in a burst.
                while not self._hand_over(theirs):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                undo.pop_all()
        return ours

    async def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        await asyncio.wait([self._life], timeout=_GRACE_S)
        self._process.kill()
        await self._life

    def _hand_over(self, connection: socket.socket) -> bool:
        try:
            socket.send_fds(self._channel, [b"."], [connection.fileno()])
        except BlockingIOError:
            return False
        return True

    async def _live(self, setup: Setup) -> None:
        loop, started = asyncio.get_running_loop(), None
        frames = FrameReader[Started | Logged](Started | Logged)
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_START_S) as limit:
                await loop.sock_sendall(self._channel, frame(setup))
                while data := await loop.sock_recv(self._channel, 2**16):
                    for message in frames.feed(data):
                        if isinstance(message, Logged):
                            log.log(message.level, "%s", message.text)
                            continue
                        started = message
                        if message.failure is None:
                            limit.reschedule(None)
                            self._settled.set()
        self._channel.close()
        self._process.kill()
        if started is not None and started.failure is None:
            # A request that comes from now on starts the next one.
            self.ended_at = time.monotonic()
        await asyncio.to_thread(self._process.communicate)
        ending = describe_exit(self._process.returncode)
        if started is None or started.failure is not None:
            cause = started.failure if started else f"It {ending}. The server's log has the cause."
            self.failure = f"The console could not start. {cause}"
        self.ended_at = time.monotonic()
        self._settled.set()
        if not self._closing:
            log.error("%s", self.failure or f"The console {ending}.")


class ConsoleProxy:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._child: ConsoleChild | None = None
        self._closed = self._has_seen_store = False
        self._pause_s, self._restarted_at = 1.0, -math.inf

    def start_if_needed(self, store_status: StoreStatus) -> None:
        """Starts the console if an earlier server, or a console that died, left queued runs."""
        first, self._has_seen_store, child = not self._has_seen_store, True, self._child
        if not (store_status.has_work and (child.ended_at is not None if child else first)):
            return
        since = time.monotonic() - self._restarted_at
        if since > self._pause_s:
            self._pause_s = 1 if since > 2 * _LONGEST_PAUSE_S else 2 * self._pause_s
            self._pause_s, self._restarted_at = (
                min(self._pause_s, _LONGEST_PAUSE_S),
                time.monotonic(),
            )
            with contextlib.suppress(OSError, Unavailable):
                self._current()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises only while nothing has been sent."""
        try:
            await self._exchange(arrival_of(scope), receive, send)
        except Unavailable as error:
            record = record_of(scope)
            if record.sent_status is None:
                raise
            # The connection is closed, so the client can tell that the body is not whole.
            record.error = error

    async def ask(self, arrival: Arrival) -> Any:
        """Sends the console a request with no body. Returns its JSON, or raises its error."""
        got: list[Message] = []
        waiting = asyncio.Queue[Message]()
        waiting.put_nowait({"type": "http.request"})

        async def keep(message: Message) -> None:
            got.append(message)

        await self._exchange(arrival, waiting.get, keep)
        answer = msgspec.json.decode(b"".join(message.get("body", b"") for message in got))
        if (status := got[0]["status"]) != 200:
            error = answer["error"]
            raise error_with_status(status, error["message"], code=error["code"])
        return answer

    async def close(self) -> None:
        self._closed = True
        if self._child is not None:
            await self._child.close()

    def _current(self) -> ConsoleChild:
        if self._closed:
            raise unavailable("The server is stopping. Try again when it is back.")
        child = self._child
        if child is None or (
            child.ended_at is not None
            and (child.failure is None or time.monotonic() - child.ended_at > _RETRY_AFTER_S)
        ):
            child = self._child = ConsoleChild(self.setup)
        return child

    async def _exchange(self, arrival: Arrival, receive: Receive, send: Send) -> None:
        try:
            connection = await self._current().connect()
        except OSError as error:
            raise unavailable(
                f"The console is out of reach: {error.strerror}. Try again."
            ) from None
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        writer.write(frame(arrival))
        passing = asyncio.create_task(_pass_request(receive, writer))
        frames = FrameReader[dict[str, Any]](dict[str, Any])
        try:
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(2**16):
                    for message in frames.feed(data):
                        await send(message)
                        if "status" not in message and not message.get("more_body"):
                            return
            if not (passing.done() and passing.result()):
                raise unavailable(_LOST)
        finally:
            passing.cancel()
            writer.transport.abort()


def arrival_of(scope: Scope) -> Arrival:
    return Arrival(
        method=scope["method"],
        path=scope["path"],
        query=scope["query_string"],
        headers=scope["headers"],
        peer=(scope["client"] or [""])[0],
        standing=scope["standing"],
    )


async def _pass_request(receive: Receive, writer: asyncio.StreamWriter) -> bool:
    """Forwards the request's body to the console. Returns whether the client disconnected."""
    with contextlib.suppress(ConnectionError):
        while (message := await receive())["type"] != "http.disconnect":
            if writer.is_closing():
                return False
            writer.write(frame(message))
            await writer.drain()
        writer.transport.abort()
        return True
    return False
