"""Who may talk to the server. Every route is closed unless it is named here."""

import hmac
import html
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenrig.config.settings import ServerSettings
from tokenrig.core.errors import Forbidden, TokenrigError, Unauthorized, Unavailable
from tokenrig.protocol.urls import is_loopback
from tokenrig.server.console_messages import COOKIE, TOKEN_PREFIX, Standing, is_for_console
from tokenrig.server.console_proxy import ConsoleProxy, arrival_of
from tokenrig.server.keys import ADMIN_VARIABLE, offered_keys
from tokenrig.server.request_record import record_of
from tokenrig.server.responses import error_response
from tokenrig.server.store_watch import StoreWatch

OPEN_PATHS = frozenset({"/health", "/healthz"})
# The starts of the names of headers that reverse proxies, tunnels and CDNs add to a request.
_PROXY_HEADERS = (
    "forwarded",
    "x-forwarded",
    "x-original-forwarded",
    "x-real-ip",
    "x-client-ip",
    "true-client-ip",
    "cf-connecting-ip",
    "cdn-loop",
)


class Auth:
    """Refuses unknown callers, and sets the scope's `admin` for the others.

    It hands the console's paths to the console, which decides for itself who may use them.
    """

    def __init__(
        self,
        app: ASGIApp,
        console: ConsoleProxy,
        store_watch: StoreWatch,
        settings: ServerSettings,
        keys: Mapping[str, str],
        *,
        exposed: bool,
    ) -> None:
        self._app, self._console, self._store_watch = app, console, store_watch
        self._keys = keys
        # Beyond loopback, not even `tokenrig users open` opens the server.
        self._always_closed = exposed or bool(keys)
        self._console_key = [console.setup.admin_key]
        self._admin_keys = [
            *self._console_key,
            *(k for v, k in keys.items() if v == ADMIN_VARIABLE),
        ]
        self._inference_keys = [console.setup.inference_key, *keys.values()]
        self._hosts = {_host_name(host) or host for host in settings.allowed_hosts}
        self._origins = cors_origins(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        offered = list(offered_keys(headers))
        scope["from_console"] = _any_of(offered, self._console_key)
        try:
            scope["standing"] = await self._standing(path, headers, offered)
            if is_for_console(path):
                return await self._console(scope, receive, send)
            scope["admin"] = path not in OPEN_PATHS and await self._authenticate(
                scope, headers, offered
            )
        except TokenrigError as refusal:
            await _refused(refusal, scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _standing(self, path: str, headers: Headers, offered: Sequence[str]) -> Standing:
        if _any_of(offered, self._admin_keys):
            return "admin_key"
        if _any_of(offered, self._inference_keys):
            return "inference_key"
        try:
            if self._always_closed or (await self._store_watch.current()).is_closed:
                return "stranger"
        except TokenrigError as error:
            if path in OPEN_PATHS:
                return "stranger"
            if _proxy_header(headers):
                # The cause names files of this machine, so it is hidden from outside callers.
                hidden = "The server can't read its database. Its log has the cause."
                raise Unavailable(hidden, code=error.code) from None
            self._check_caller(headers)
            raise
        if header := _proxy_header(headers):
            if path in OPEN_PATHS:
                return "stranger"
            raise Forbidden(
                f"This request came through a proxy (it has the header {header[:80]}), and the "
                "server has no key and no user, so every caller would be an admin. Restart it with "
                f"TOKENRIG_API_KEY or {ADMIN_VARIABLE}, or run 'tokenrig users add NAME'.",
                code="proxy_needs_key",
            )
        self._check_caller(headers)
        return "local"

    async def _authenticate(self, scope: Scope, headers: Headers, offered: Sequence[str]) -> bool:
        """Returns whether the caller is an admin, and raises for one who is not known."""
        if scope["standing"] != "stranger":
            return scope["standing"] in ("admin_key", "local")
        has_token = any(key.startswith(TOKEN_PREFIX) for key in offered)
        if has_token or f"{COOKIE}=" in headers.get("cookie", ""):
            question = {"method": "GET", "path": "/api/me", "judged_method": scope["method"]}
            person = await self._console.ask(msgspec.structs.replace(arrival_of(scope), **question))
            return bool(person["admin"])
        if not (self._always_closed or (await self._store_watch.current()).has_users):
            raise Unauthorized(
                "This server has been closed since its last user was removed. On its machine, run "
                "'tokenrig users add NAME', or 'tokenrig users open' to do without signing in."
            )
        wanted = f"its {' or '.join(self._keys)}" if self._keys else "a token from POST /api/login"
        raise Unauthorized(
            f"{'The key is wrong' if offered else 'This server needs a key'}. Send {wanted} as a "
            "bearer token, or in an api-key or x-api-key header."
        )

    def _check_caller(self, headers: Headers) -> None:
        """With no key and no user, this is all that keeps a web page from driving the server."""
        host = headers.get("host", "localhost").lower()
        name = _host_name(host)
        if not (is_loopback(name) or name in self._hosts or "*" in self._hosts):
            raise Forbidden(
                f"This server does not go by the name '{host[:200]}'. "
                "To allow it, add it to allowed_hosts under [server]."
            )
        origin = headers.get("origin")
        if origin is None or "*" in self._origins or origin.lower() in self._origins:
            return
        if origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Forbidden(
                f"Pages from '{origin[:200]}' may not use this server. "
                "To allow them, add that origin to cors_origins under [server]."
            )


def check_admin(scope: Scope, keys: Mapping[str, str]) -> None:
    if not scope.get("admin"):
        if scope["standing"] == "stranger":
            raise Forbidden("Only an admin may manage the server. Ask one.", code="admin_required")
        remedy = "Send its" if ADMIN_VARIABLE in keys else "Restart it with a"
        raise Forbidden(
            f"This route manages the server, and that key is for inference only. {remedy} "
            f"{ADMIN_VARIABLE}.",
            code="admin_key_required",
        )


def cors_origins(settings: ServerSettings) -> list[str]:
    """The allowed origins, spelt as a browser sends them."""
    return [origin.lower().rstrip("/") for origin in settings.cors_origins]


def _proxy_header(headers: Headers) -> str | None:
    """The name of a header that a proxy has added, if there is one. Its value may be empty."""
    return next((n for n in headers if n == "via" or n.startswith(_PROXY_HEADERS)), None)


def _any_of(offered: Sequence[str], known: Sequence[str]) -> bool:
    return any(hmac.compare_digest(a.encode(), b.encode()) for a in offered for b in known)


def _refused(error: TokenrigError, scope: Scope) -> Response:
    """A person who opens a page gets a page, also when there is no console to make one."""
    path = scope["path"]
    if not is_for_console(path) or path.startswith("/api/"):
        return error_response(error, scope)
    record_of(scope).error = error
    return HTMLResponse(
        '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">'
        '<meta name="color-scheme" content="light dark"><title>tokenrig</title>'
        '<body style="max-width: 36em; margin: 15vh auto; padding: 16px; font: 16px/1.5 system-ui;'
        ' overflow-wrap: anywhere"><h1>The console is not available</h1>'
        f"<p>{html.escape(error.message).encode(errors='replace').decode()}</p>",
        error.status,
        {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'"},
    )


def _host_name(host: str) -> str:
    """The host without its port, or an empty string if it is malformed."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == host and "@" not in host else ""
