"""The simulator's routes."""

import asyncio
import contextlib
import gc
import re
import socket
import time
from collections.abc import AsyncIterator
from urllib.parse import parse_qs, unquote

import msgspec

from tokenrig.core.errors import Forbidden, InvalidInput
from tokenrig.protocol.models import Model, ModelList
from tokenrig.simulator.connection import Connection, ParseQueue, Request
from tokenrig.simulator.rate_limits import Quota
from tokenrig.simulator.replies import BlockContent, Content, TextContent, VectorContent
from tokenrig.simulator.requests import (
    MODEL,
    ChatBody,
    CompletionBody,
    EmbeddingsBody,
    MessagesBody,
    ResponsesBody,
    decode,
)
from tokenrig.simulator.settings import Settings
from tokenrig.simulator.stats import Stats
from tokenrig.simulator.token_scheduler import ScheduledReply, TokenScheduler

# The system cuts it to its own ceiling.
_BACKLOG = 65535
_SHAPES: dict[
    str, type[ChatBody | CompletionBody | EmbeddingsBody | ResponsesBody | MessagesBody]
] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingsBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_PAGES = ("/v1/models", "/health", "/stats")
_LOOPBACK = re.compile(rb"(127(\.\d+){3}|\[::1\]|([\w.-]+\.)?localhost)(:\d+)?")


class _NoRoute(InvalidInput):
    status = 404


class _WrongMethod(InvalidInput):
    status = 405


class Endpoint:
    def __init__(self, settings: Settings) -> None:
        self._default_tokens = settings.tokens
        self._stats = Stats()
        self._quota = Quota(settings.rpm, settings.tpm)
        self._scheduler = TokenScheduler(settings, self._stats)
        self._model = Model(
            id=MODEL,
            object="model",
            created=int(time.time()),
            owned_by="tokenrig",
            aliases=(),
            loaded=True,
            max_model_len=None,
            state="loaded",
            engine="simulator",
            origin="configured",
            load_error=None,
            pull=None,
            task=None,
        )

    def route(self, connection: Connection, request: Request, arrived: float) -> None:
        path, _, query = request.target.partition("?")
        allowed = ("POST",) if path in _SHAPES else ("GET", "HEAD")
        try:
            _check_caller(request.headers)
            if not (path in _SHAPES or path in _PAGES or path.startswith("/v1/models/")):
                known = ", ".join([*_SHAPES, *_PAGES])
                raise _NoRoute(f"There is no {path[:200]} here. The routes are {known}.")
            if request.method not in allowed:
                wrong = _WrongMethod(f"{path[:200]} takes {allowed[0]}, not {request.method}.")
                connection.refuse(wrong, {"allow": ", ".join(allowed)})
            elif path in _SHAPES:
                self._begin(connection, self._content(path, request.body), arrived)
            else:
                connection.answer(200, msgspec.json.encode(self._page(path, query)))
        except InvalidInput as error:
            connection.refuse(error)

    def _content(self, path: str, data: bytes) -> Content:
        body = decode(data, _SHAPES[path])
        if isinstance(body, EmbeddingsBody):
            return VectorContent(body)
        if isinstance(body, ResponsesBody | MessagesBody):
            return BlockContent(body, self._default_tokens)
        return TextContent(body, self._default_tokens)

    def _begin(self, connection: Connection, content: Content, arrived: float) -> None:
        tokens = content.input_tokens + content.output_tokens
        verdict = self._quota.charge(tokens, time.monotonic(), anthropic=connection.of_messages)
        if verdict.refusal is not None:
            self._stats.refused += 1
            connection.refuse(verdict.refusal, verdict.headers)
            return
        connection.pending = reply = ScheduledReply(
            self._scheduler, connection, content, verdict.headers
        )
        self._scheduler.submit(reply, arrived)

    def _page(self, path: str, query: str) -> object:
        if path == "/health":
            return {"status": "ok"}
        if path == "/v1/models":
            return ModelList("list", [self._model])
        if path == "/stats":
            document = self._stats.document()
            if parse_qs(query).get("reset") == ["1"]:
                self._stats.reset()
            return document
        return msgspec.structs.replace(self._model, id=unquote(path.removeprefix("/v1/models/")))


def _check_caller(headers: dict[bytes, bytes]) -> None:
    """There is no key, so this is all that keeps a web page from driving it."""
    host = headers.get(b"host", b"localhost").lower()
    if not _LOOPBACK.fullmatch(host):
        raise Forbidden("The simulator goes only by 127.0.0.1 and localhost. Send such a Host.")
    if headers.get(b"origin", b"http://" + host).lower() != b"http://" + host:
        raise Forbidden("Web pages may not use the simulator. Send no Origin.")


@contextlib.asynccontextmanager
async def simulating(listener: socket.socket, settings: Settings) -> AsyncIterator[None]:
    """For a process that does nothing else. Replies under way are cut off at the end."""
    endpoint, parse_queue = Endpoint(settings), ParseQueue(settings.ttft_s / 2)
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(endpoint.route, parse_queue), sock=listener, backlog=_BACKLOG
    )
    # A collection that walked every imported module would make tokens late.
    gc.freeze()
    try:
        yield
    finally:
        server.close()
