"""One life of the console's process."""

import asyncio
import contextlib
import logging
import os
import socket
import time

from tokenrig.core.errors import Unavailable
from tokenrig.process.affinity import keep_off
from tokenrig.process.channel import FrameReader, frame
from tokenrig.process.spawn import describe_exit, spawn
from tokenrig.server.console_messages import Logged, Setup, Started

log = logging.getLogger("tokenrig")

_ENTRY = "tokenrig.console.process:run"
_START_S = 120
_GRACE_S = 10


def unavailable(cause: str) -> Unavailable:
    return Unavailable(cause, code="console_unavailable")


class ConsoleChild:
    def __init__(self, setup: Setup) -> None:
        # Why it could not start.
        self.failure: str | None = None
        self.ended_at: float | None = None
        self._process, self._channel = spawn(_ENTRY, os.environ, own_session=True)
        # It would inherit this thread's narrowed cores, and hand them on to load tests.
        keep_off(None, self._process.pid)
        self._channel.setblocking(False)
        self._settled, self._handing = asyncio.Event(), asyncio.Lock()
        self._closing = False
        self._life = asyncio.create_task(self._live(setup))

    async def connect(self) -> socket.socket:
        """A socket for one request. It waits for the start."""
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
