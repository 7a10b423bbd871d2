"""From what a person types as a server's address to the URLs of its routes."""

import ipaddress
import re
from typing import Literal
from urllib.parse import SplitResult, quote, urlsplit

import msgspec

from tokenrig.core.errors import InvalidInput

CHAT = "chat/completions"
COMPLETIONS = "completions"
EMBEDDINGS = "embeddings"
RESPONSES = "responses"
MESSAGES = "messages"
MODELS = "models"

_PORTS = {"http": 80, "https": 443}
# The shortest base wins, so that "chat" is never taken for part of it. Azure has a base that is
# itself called /models, so that name is a route only after a version.
_ROUTE = re.compile(
    r"(.*?)/(chat/completions|completions|embeddings|responses|messages|(?<=/v\d/)models)"
)
_HOST = re.compile(r"[\w.-]+|[0-9a-f:.]+", re.ASCII)
_URL_SAFE = "/%:@!$&'()*+,;=?[]"
# No message repeats the URL, which may hold a key.
_FORMS = "Give a host (127.0.0.1:8100), a base (https://host/v1) or an endpoint's full URL."


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class ApiAddress(msgspec.Struct, frozen=True):
    """Every part is ASCII, and fit to be written into a request."""

    scheme: Literal["http", "https"]
    host: str
    port: int
    # The path that routes are under, with no slash at its end.
    base: str
    query: str = ""
    # The route that was typed, if it was a full URL.
    route: str | None = None

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    def path(self, route: str) -> str:
        return f"{self.base}/{route}" + (f"?{self.query}" if self.query else "")

    def url(self, route: str) -> str:
        return f"{self.scheme}://{self.authority}{self.path(route)}"

    def shown(self, route: str) -> str:
        """For messages and results: without the query, which may hold a key."""
        return self.url(route).partition("?")[0]


def parse_address(typed: str) -> ApiAddress:
    text = typed.strip()
    try:
        parts = urlsplit(text if re.match(r"[A-Za-z][\w+.-]*://", text) else f"//{text}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        path, query = quote(parts.path, _URL_SAFE).rstrip("/"), quote(parts.query, _URL_SAFE)
    except ValueError:
        raise InvalidInput(f"The URL cannot be read. {_FORMS}") from None
    if parts.username is not None:
        raise InvalidInput("The URL holds a user name or password. Send that as a key or a header.")
    if not _HOST.fullmatch(host) or host in _PORTS or port == 0:
        raise InvalidInput(f"The URL has no usable host and port. {_FORMS}")
    scheme = _scheme(parts, host)
    full = _ROUTE.fullmatch(path)
    base, route = (full[1], full[2]) if full else (path or "/v1", None)
    return ApiAddress(scheme, host, port or _PORTS[scheme], base, query, route)


def _scheme(parts: SplitResult, host: str) -> Literal["http", "https"]:
    """When none is typed, a public-looking name gets HTTPS, so that a key isn't sent in clear."""
    if parts.scheme not in ("", *_PORTS):
        raise InvalidInput(f"The URL must start with http:// or https://. {_FORMS}")
    if parts.scheme:
        secure = parts.scheme == "https"
    elif parts.port:
        secure = parts.port == _PORTS["https"]
    else:
        secure = "." in host and not _is_ip(host)
    return "https" if secure else "http"


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
