"""The HTTP client for one process of a program, over its Unix socket."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.engines.remote.connection import ConnectionPool, Upstream
from tokenrig.engines.remote.engine import RemoteEngine
from tokenrig.engines.remote.request import RemoteRequest
from tokenrig.protocol.sse import EventDecoder
from tokenrig.protocol.upstream.bodies import Fields
from tokenrig.protocol.upstream.failures import bad_reply

NO_ROUTE = "missing_route"
OTHER_VERSION = "Install a recent version, or start it yourself and use the openai engine."
# llama-server may drop a connection after a stream, just as the next request is written to it.
_ONE_USE = {"connection": "close"}
# Connections beyond one for each slot. A Unix socket refuses connections beyond its backlog, where
# TCP would make them wait, and llama-server's backlog is 512.
_SPARE_CONNECTIONS = 64
# vLLM closes a connection that has idled for 5 s, and a request sent at that moment is lost.
_KEEP_S = 4


class _SocketConnectionPool(ConnectionPool):
    def __init__(self, upstream: Upstream, socket: Path, slots: int) -> None:
        super().__init__(upstream)
        self._socket = socket
        self._limit = slots + _SPARE_CONNECTIONS

    def _open(self) -> aiohttp.ClientSession:
        path = str(self._socket)
        return aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(path, keepalive_timeout=_KEEP_S, limit=self._limit),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )


class Client(RemoteEngine):
    def __init__(self, upstream: Upstream, socket: Path, slots: int) -> None:
        super().__init__(upstream)
        self.pool = _SocketConnectionPool(upstream, socket, slots)

    async def fetch(self, method: str, path: str, body: object = None) -> bytes:
        with self._expecting(path):
            return await super().fetch(method, path, body)

    async def chunks(
        self, route: str, body: Fields, trace: Mapping[str, str]
    ) -> AsyncGenerator[bytes]:
        """The data of each event of a stream. `route` is as the path of `fetch`."""
        address, path = self.upstream.address, route
        if route.startswith("/"):
            address, path = msgspec.structs.replace(address, base=""), route[1:]
        url, data, decoder = address.url(path), msgspec.json.encode(body), EventDecoder()
        remote_request = RemoteRequest(
            self.pool, "POST", url, data, {**trace, **_ONE_USE}, streamed=True
        )
        with contextlib.closing(remote_request):
            with self._expecting(route):
                await remote_request.open()
            while data := await remote_request.read():
                for chunk in decoder.feed(data):
                    yield chunk
            for chunk in decoder.finish():
                yield chunk

    @contextlib.contextmanager
    def _expecting(self, path: str) -> Iterator[None]:
        """Reports a missing route as the program's fault. Our client would take a 404 for its
        model.
        """
        try:
            yield
        except TokenrigError as error:
            if error.status not in (404, 405):
                raise
            route = path if path.startswith("/") else f"/v1/{path}"
            lack = f"{self.upstream.name} has no route {route}"
            raise bad_reply(f"It seems that {lack}. {OTHER_VERSION}", NO_ROUTE) from None


# Posts to a route that runs the model, when its turn has come.
Ask = Callable[[str, Fields], Awaitable[Any]]
