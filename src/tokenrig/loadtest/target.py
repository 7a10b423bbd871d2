"""The endpoint under test, and the bytes of a request to it."""

from collections.abc import Mapping, Sequence

from tokenrig.core.errors import InvalidInput
from tokenrig.core.version import __version__
from tokenrig.loadtest.network import find_route
from tokenrig.loadtest.rows import Endpoint
from tokenrig.protocol import urls
from tokenrig.protocol.keys import HEADER_NAME, KEY_HEADERS, key_header, usual_variable
from tokenrig.protocol.upstream.providers import api_address

ROUTES: dict[Endpoint, str] = {
    "chat": urls.CHAT,
    "completions": urls.COMPLETIONS,
    "embeddings": urls.EMBEDDINGS,
    "responses": urls.RESPONSES,
    "messages": urls.MESSAGES,
}
_FRAMING = ("content-length", "transfer-encoding")


class Target:
    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        endpoint: Endpoint | None = None,
        headers: Sequence[tuple[str, str]] = (),
        key_variable: str | None = None,
        ca_file: str | None = None,
        environment: Mapping[str, str],
    ) -> None:
        self.address = api_address(url, model)
        self.endpoint = _choose_endpoint(self.address.route, endpoint)
        self.shown_url = self.address.shown(ROUTES[self.endpoint])
        for name, value in headers:
            _check_header(name, value)
        given = [*headers, *self._key(headers, key_variable, environment)]
        self.route = find_route(self.address, ca_file, environment)
        proxy = self.route.proxy
        # Plain HTTP is forwarded by the proxy. HTTPS is tunnelled, so a header meant for the proxy
        # would reach the server.
        self._forwarded = proxy is not None and self.address.scheme == "http"
        self.secret_values = [value for _, value in given]
        if proxy and proxy.authorization:
            self.secret_values.append(proxy.authorization)
            if self._forwarded:
                given.append(("Proxy-Authorization", proxy.authorization))
        usual = {
            "Host": self.address.authority,
            "User-Agent": f"tokenrig/{__version__}",
            "Accept": "*/*",
            # Compression buffers chunks, which would distort their times.
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
        }
        if self.endpoint == "messages":
            usual["anthropic-version"] = "2023-06-01"
        replaced = {name.lower() for name, _ in given}
        kept = [(name, value) for name, value in usual.items() if name.lower() not in replaced]
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in (*kept, *given))
        # The request line and the headers, except Content-Length.
        self.post_head = self._head("POST", ROUTES[self.endpoint])

    def post_request(self, body: bytes) -> bytes:
        return b"%bContent-Length: %d\r\n\r\n%b" % (self.post_head, len(body), body)

    def models_request(self) -> bytes:
        return self._head("GET", urls.MODELS) + b"\r\n"

    def _head(self, method: str, route: str) -> bytes:
        where = self.address.url(route) if self._forwarded else self.address.path(route)
        return f"{method} {where} HTTP/1.1\r\n{self._headers}".encode()

    def _key(
        self,
        headers: Sequence[tuple[str, str]],
        variable: str | None,
        environment: Mapping[str, str],
    ) -> list[tuple[str, str]]:
        names = {name.lower() for name, _ in headers}
        if variable is None:
            variable = usual_variable(self.address)
            if variable is None or not environment.get(variable) or names & KEY_HEADERS:
                return []
        name, value = key_header(
            self.address, variable, environment, messages=self.endpoint == "messages"
        )
        if name.lower() in names:
            raise InvalidInput(f"--header and --api-key-env both set {name}. Give one of them.")
        return [(name, value)]


def _choose_endpoint(route: str | None, asked: Endpoint | None) -> Endpoint:
    if route in (None, urls.MODELS):
        return asked or "chat"
    typed = next(name for name, its_route in ROUTES.items() if its_route == route)
    if asked not in (None, typed):
        raise InvalidInput(f"The URL ends in /{route}, but --endpoint is {asked}. Leave one out.")
    return typed


def _check_header(name: str, value: str) -> None:
    if not HEADER_NAME.fullmatch(name):
        raise InvalidInput("A --header's name is not valid. Write it as 'Name: value'.")
    if not value.isprintable():
        raise InvalidInput(f"The header {name} holds a line break or a control character.")
    if name.lower() in _FRAMING:
        raise InvalidInput(f"{name} is worked out for each request. Leave that --header out.")
