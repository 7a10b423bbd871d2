"""The entry point of the console's process, which the server starts when it is first needed.

The console listens on no port. For each request, `server/console_proxy.py` passes it a socket that
carries ASGI messages.
"""

import asyncio
import contextlib
import logging
import socket
from collections import deque
from typing import Any

import msgspec
import uvloop
from starlette.types import ASGIApp, Message

from tokenrig.console.app import running_console
from tokenrig.console.router import lower_session_priority
from tokenrig.core.errors import Failure, TokenrigError
from tokenrig.process.channel import Channel, FrameReader, frame
from tokenrig.server.console_messages import Arrival, Logged, Setup, Started

log = logging.getLogger("tokenrig")

_LAST_ANSWERS_S = 1


class _ServerLogHandler(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="backslashreplace").decode()
        with contextlib.suppress(OSError):
            self._channel.send(Logged(record.levelno, text))


def run(channel: Channel) -> None:
    logging.basicConfig(format="%(message)s", handlers=[_ServerLogHandler(channel)])
    lower_session_priority()
    uvloop.run(_serve(channel.receive_one(Setup), channel))


async def _serve(setup: Setup, channel: Channel) -> None:
    """Answers requests until the server closes the channel."""
    answering: set[asyncio.Task[None]] = set()
    async with contextlib.AsyncExitStack() as stack:
        try:
            app = await stack.enter_async_context(running_console(setup))
        except TokenrigError as error:
            channel.send(Started(Failure.of(error).message))
            return
        channel.send(Started())
        while True:
            data, sockets, *_ = await asyncio.to_thread(socket.recv_fds, channel.connection, 1, 1)
            if not data:
                break
            for number in sockets:
                task = asyncio.create_task(_answer(app, socket.socket(fileno=number)))
                answering.add(task)
                task.add_done_callback(answering.discard)
        if answering:
            await asyncio.wait(answering, timeout=_LAST_ANSWERS_S)


async def _answer(app: ASGIApp, connection: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    frames, waiting = FrameReader[dict[str, Any]](dict[str, Any]), deque[Message]()

    async def receive() -> Message:
        while not waiting:
            data = b""
            with contextlib.suppress(ConnectionError):
                data = await reader.read(2**16)
            if not data:
                return {"type": "http.disconnect"}
            waiting.extend(frames.feed(data))
        return waiting.popleft()

    async def send(message: Message) -> None:
        if writer.is_closing():
            raise ConnectionResetError
        writer.write(frame(message))
        await writer.drain()

    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        if "standing" in (first := await receive()):
            try:
                await app(_scope(msgspec.convert(first, Arrival)), receive, send)
            except TokenrigError as error:
                log.error("A download was broken off. %s", error.message)
                return
            # Read the rest of a refused body. Closing with unread data could lose the refusal.
            if not writer.is_closing():
                writer.write_eof()
            while await reader.read(2**16):
                pass


def _scope(arrival: Arrival) -> dict[str, Any]:
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "scheme": "http",
        "method": arrival.method,
        "path": arrival.path,
        "query_string": arrival.query,
        "headers": arrival.headers,
        "client": (arrival.peer, 0),
        "standing": arrival.standing,
        "judged_method": arrival.judged_method or arrival.method,
    }
