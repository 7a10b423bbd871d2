"""Answers: a JSON value, an error, or a generation that ends when its client leaves."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenrig.core.errors import TokenrigError
from tokenrig.core.request_memory import CURRENT
from tokenrig.protocol.anthropic.reply import MessagesError
from tokenrig.protocol.errors import encode_error
from tokenrig.protocol.replies import Encoder
from tokenrig.runtime.runtime import Answer
from tokenrig.server.request_record import record_of

MESSAGES_PATH = "/v1/messages"
_JSON = "application/json"
_PIECE_BYTES = 2**18
# Errors on these paths repeat their message at the top level, where cortex.cpp's clients read it.
_CORTEX_ROUTES = ("/inferences/", "/v1/models", "/v1/engines")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx would hold the chunks back.
    (b"x-accel-buffering", b"no"),
]

Start = Callable[[], Awaitable[Answer]]


def json_response(value: object, status: int = 200) -> Response:
    return encoded_response(msgspec.json.encode(value), status)


def encoded_response(json: bytes, status: int = 200) -> Response:
    kind = _Large if len(json) > _PIECE_BYTES else Response
    return kind(json, status, media_type=_JSON)


def piecewise_response(json: Iterator[bytes]) -> Response:
    """Other requests get a turn after each piece."""
    start = list(itertools.islice(json, 2))
    return _Piecewise(itertools.chain(start, json)) if start[1:] else encoded_response(start[0])


def error_response(error: TokenrigError, scope: Scope) -> Response:
    record, path = record_of(scope), scope["path"]
    record.error = error
    if path.startswith(MESSAGES_PATH):
        return refusal(error, msgspec.json.encode(MessagesError.of(error, record.id)))
    return refusal(error, encode_error(error, for_cortex=path.startswith(_CORTEX_ROUTES)))


def with_headers(response: Response, headers: Mapping[str, str]) -> Response:
    response.raw_headers += _raw(headers)
    return response


def _raw(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def refusal(error: TokenrigError, body: bytes | None = None) -> Response:
    body = body or encode_error(error)
    headers = {"www-authenticate": "Bearer"} if error.status == 401 else {}
    headers |= error.headers or {}
    if error.retry_after is not None:
        headers["retry-after-ms"] = str(math.ceil(1000 * error.retry_after))
        headers["retry-after"] = str(math.ceil(error.retry_after))
    elif error.status == 429:
        headers["retry-after"] = "1"
    return Response(body, error.status, headers, _JSON)


class _Large(Response):
    """Sent in pieces, so that the body counts as the request's memory until it has been read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, body = self.status_code, self.body
        await send({"type": "http.response.start", "status": status, "headers": self.raw_headers})
        for start in range(0, len(body), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            more = end < len(body)
            await send({"type": "http.response.body", "body": body[start:end], "more_body": more})


class _Piecewise(Response):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self.raw_headers = [(b"content-type", _JSON.encode())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for piece in self._pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body"})


class _Cancellable(Response):
    """Loading, queueing and generating all happen in here, so a disconnect cancels any of them."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the next message can only be the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class DeferredResponse(_Cancellable):
    def __init__(self, work: Callable[[], Awaitable[Response]]) -> None:
        self._work = work

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._work()
        await response(scope, receive, send)


class WholeResponse(_Cancellable):
    def __init__(self, start: Start, encoder: Encoder) -> None:
        self._start = start
        self._encoder = encoder

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, memory = record_of(scope), CURRENT.get()
        with contextlib.closing(await self._start()) as stream:
            async for events in stream:
                memory.take_reply(events)
                record.saw(events)
                self._encoder.gather(events)
        response = encoded_response(self._encoder.gathered())
        await with_headers(response, stream.head.headers)(scope, receive, send)


class StreamedResponse(_Cancellable):
    """Headers wait until the request is known to be valid, so that a refusal has its status.

    Only a model that is slow to load makes them go earlier, with the first keep-alive comment.
    """

    def __init__(self, start: Start, encoder: Encoder, keepalive: float) -> None:
        self._start = start
        self._encoder = encoder
        self._keepalive = keepalive
        self._begun = False
        self._last_write = time.monotonic()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        record, last = record_of(scope), b""
        try:
            with contextlib.closing(await self._start()) as stream:
                self._encoder.input_tokens = stream.head.input_tokens
                await self._begin(send, stream.head.headers)
                if opening := self._encoder.stream([]):
                    await self._write(send, opening)
                async for events in stream:
                    record.saw(events)
                    if chunks := self._encoder.stream(events):
                        await self._write(send, chunks)
        except TokenrigError as error:
            if not self._begun:
                raise
            record.error = error
            last = self._encoder.failure(error)
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_write + self._keepalive - time.monotonic())
            if time.monotonic() - self._last_write >= self._keepalive:
                await self._begin(send)
                await self._write(send, self._encoder.keepalive)

    async def _begin(self, send: Send, passed: Mapping[str, str] | None = None) -> None:
        if not self._begun:
            self._begun = True
            headers = _STREAM_HEADERS + _raw(passed or {})
            await send({"type": "http.response.start", "status": 200, "headers": headers})

    def _write(self, send: Send, data: bytes) -> Awaitable[None]:
        self._last_write = time.monotonic()
        return send({"type": "http.response.body", "body": data, "more_body": True})
