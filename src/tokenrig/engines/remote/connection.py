"""The settings of a remote, and the pool of connections to it."""

import os
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import aiohttp
from yarl import URL

from tokenrig.config.settings import Task
from tokenrig.core.errors import InvalidInput, TokenrigError, Unavailable
from tokenrig.core.version import __version__
from tokenrig.protocol.network import ca_file_problem, find_proxy, tls_context
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.sse import MAX_EVENT_BYTES
from tokenrig.protocol.urls import ApiAddress

CONNECT_TIMEOUT = 10
# Seconds to keep an idle connection. Many servers close one after 5 s, and a request that is sent
# at that moment is lost unless it can be retried.
_KEEP_WITHOUT_RETRIES, _KEEP = 4, 30
_USUAL_HEADERS = {
    "User-Agent": f"tokenrig/{__version__}",
    "Content-Type": "application/json",
    # A compressor on the way would hold a stream's chunks back.
    "Accept-Encoding": "identity",
}


@dataclass(frozen=True)
class Upstream:
    # What messages call it, as the subject of a sentence.
    name: str
    address: ApiAddress = field(repr=False)
    # The remote's name for the model. None sends no name.
    model: str | None = None
    # These include the API key. Their values are hidden in errors.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    retries: int = 2
    # Seconds for a whole request, with its retries.
    timeout: float = 600
    # Seconds of silence in a streamed request.
    idle_timeout: float = 120
    ca_bundle: str | None = None
    # Whether HTTPS_PROXY, HTTP_PROXY and NO_PROXY apply.
    use_proxy: bool = True
    # If None, the model's name decides, and then what the remote says of max_tokens.
    reasoning_model: bool | None = None
    # For `EngineInfo`.
    engine: str = "openai"
    task: Task | None = None
    # What a message adds when the remote can't be reached, and when it answers 401.
    unreachable_remedy: str = "Check the address, and that the server is running."
    key_remedy: str = ""
    event_bytes: int = MAX_EVENT_BYTES


class ConnectionPool:
    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self._tls = _tls(upstream.ca_bundle)
        self._given = {name.lower() for name in upstream.headers}
        self._headers = self._unless_given(_USUAL_HEADERS) | dict(upstream.headers)
        # aiohttp's `trust_env` would take a thread for each request, and send the keys in .netrc.
        proxy = find_proxy(upstream.address, os.environ) if upstream.use_proxy else None
        self.proxy = proxy.url if proxy else None
        login = proxy and proxy.authorization
        self._for_proxy = {"Proxy-Authorization": login} if login else {}
        if upstream.address.scheme == "http":
            # There is no tunnel, so the proxy reads the request itself.
            self._headers |= self._for_proxy
        values = [*upstream.headers.values(), *self._for_proxy.values()]
        self.secrets = Secrets.of(values, upstream.address.query)
        self._session: aiohttp.ClientSession | None = None
        # How to fail each request that is in flight.
        self.aborts: set[Callable[[TokenrigError], None]] = set()
        self._closed = False

    def send(
        self, method: str, url: str, body: bytes | None, trace: Mapping[str, str]
    ) -> Awaitable[aiohttp.ClientResponse]:
        if self._closed:
            raise self._closing()
        self._session = self._session or self._open()
        fit = {k: v for k, v in trace.items() if v.isascii() and v.isprintable()}
        return self._session.request(
            method,
            URL(url, encoded=True),
            data=body,
            headers=self._headers | self._unless_given(fit),
            allow_redirects=False,
            proxy=self.proxy,
            proxy_headers=self._for_proxy or None,
        )

    async def close(self, cause: TokenrigError | None = None) -> None:
        self._closed = True
        for abort in list(self.aborts):
            abort(cause or self._closing())
        if self._session is not None:
            await self._session.close()

    def _unless_given(self, headers: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in headers.items() if name.lower() not in self._given}

    def _closing(self) -> Unavailable:
        return Unavailable(f"The connection to {self.upstream.name} was closed on this side.")

    def _open(self) -> aiohttp.ClientSession:
        keep = _KEEP if self.upstream.retries else _KEEP_WITHOUT_RETRIES
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, keepalive_timeout=keep),
            # One client's cookie would go with the next client's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            # aiohttp's own limit on silence sets a timer for every chunk.
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
        )


def _tls(ca_bundle: str | None) -> ssl.SSLContext | bool:
    if ca_bundle is None:
        return True
    if ca_file_problem(ca_bundle):
        raise InvalidInput(
            f"ca_bundle must name a file of PEM certificates, and {ca_bundle} is not one.",
            param="ca_bundle",
        )
    return tls_context(ca_bundle)
