"""Authenticates requests, begins and ends sessions, and throttles password guesses.

A caller is locked out only by its own failures. Failures from elsewhere can at most leave it fewer
tries, so an attacker can't lock a user out.
"""

import contextlib
import hashlib
import hmac
import ipaddress
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import Request

from tokenrig.config.settings import seconds
from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.users.credentials import is_password, plain_name
from tokenrig.core.errors import Forbidden, Overloaded, Unauthorized
from tokenrig.server.console_messages import COOKIE, TOKEN_PREFIX
from tokenrig.server.keys import ADMIN_VARIABLE, offered_keys
from tokenrig.store.users import User, UserStore

# Each of the limits counts the failures in this time.
_WINDOW_S = 300
_MOST_FOR_ONE_NAME = 5
_MOST_FOR_ALL_NAMES = 30
# After this many for a name, from anywhere, each address has a single try at it. Otherwise a
# guesser would gain five tries with every address that it can use.
_MANY_GUESSES = 20
_MOST_KEPT = 20_000

_Key = tuple[str, ...]

# This cookie shows that a browser has signed in before. It grants no access.
BROWSER_COOKIE = "tokenrig_browser"

_WRONG = "The name or the password is wrong."
# No user can have this name.
_KEY_HOLDER = "admin key"


class Attempt(NamedTuple):
    # The name and the hash of its password, so that a new password starts with no failures.
    account: str
    address: str
    # When this changes, every address starts with no failures. So a new password also lets its
    # owner in from an address that was refused for guessing at other names.
    passwords_digest: str = ""
    # The id of a browser that has signed in with this password before. It is counted by itself,
    # so a guesser who shares its address can't lock it out.
    browser: str | None = None


class Throttle:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        # The times of attempts that failed or have not ended. The least recently tried is first.
        self._tries: dict[_Key, list[float]] = {}

    @contextlib.contextmanager
    def counting(self, attempt: Attempt) -> Iterator[None]:
        """The attempt has failed if the block raises `Unauthorized`.

        It counts from its start, or many guesses sent together would all be let through.
        """
        with self._lock:
            began = self._clock()
            keys = self._admit(attempt, began)
        failed = False
        try:
            yield
        except Unauthorized:
            failed = True
            raise
        finally:
            with self._lock:
                for key in keys:
                    if not failed and began in self._tries.get(key, ()):
                        self._tries[key].remove(began)

    def _admit(self, attempt: Attempt, now: float) -> list[_Key]:
        """Returns the keys under which it was counted."""
        keys: list[_Key]
        if attempt.browser is not None:
            keys = [("browser", attempt.account, attempt.browser)]
            free_at = self._free_at(keys[0], _MOST_FOR_ONE_NAME)
        else:
            network = _network(attempt.address)
            pair = ("pair", attempt.account, network)
            address = ("address", attempt.passwords_digest, network)
            account = ("account", attempt.account)
            keys = [pair, address, account]
            free_at = max(
                self._free_at(pair, _MOST_FOR_ONE_NAME),
                self._free_at(address, _MOST_FOR_ALL_NAMES),
                min(self._free_at(pair, 1), self._free_at(account, _MANY_GUESSES)),
            )
        if (wait := free_at - now) > 0:
            refusal = Overloaded(
                f"Too many attempts. Try again in {math.ceil(wait / 60)} min, or ask an admin to "
                "set a new password."
            )
            refusal.retry_after = wait
            raise refusal
        for key in keys:
            self._tries[key] = [*self._tries.pop(key, [])[-_MOST_FOR_ALL_NAMES:], now]
        while len(self._tries) > _MOST_KEPT:
            del self._tries[next(iter(self._tries))]
        return keys

    def _free_at(self, key: _Key, limit: int) -> float:
        """Returns the time from which fewer than `limit` of the key's tries are within
        the window.
        """
        times = self._tries.get(key, [])
        return times[-limit] + _WINDOW_S if len(times) >= limit else -math.inf


def _network(address: str) -> str:
    """Returns what to count attempts by: the address, or for IPv6 its /64 network."""
    with contextlib.suppress(ValueError):
        parsed = ipaddress.IPv6Address(address)
        return str(parsed.ipv4_mapped or int(parsed) >> 64)
    # A trusted proxy may pass on any text.
    return address[:64]


class NewSession(NamedTuple):
    token: str
    principal: Principal
    browser_cookie: str


class Sessions:
    def __init__(self, context: ConsoleContext) -> None:
        self.users = UserStore(context.database, context.home)
        self.lifetime_s = seconds(context.setup.settings.session)
        self._key = context.setup.login_key
        self._public = urlsplit((context.setup.settings.url or "").lower())
        self._throttle = Throttle()

    @property
    def takes_key(self) -> bool:
        return self._key is not None

    def identify(self, request: Request) -> Principal:
        standing = request.scope["standing"]
        if standing == "admin_key" or (standing == "local" and not self.users.is_closed()):
            return Principal(id=None, name="admin", admin=True)
        token, in_cookie = _token(request)
        if principal := token and self._principal(token, in_cookie):
            if in_cookie and request.scope["judged_method"] not in ("GET", "HEAD"):
                self.check_origin(request)
                _check_csrf(request, token)
            return principal
        if standing == "inference_key":
            raise Forbidden(
                f"That key is for inference only. Sign in, or send the {ADMIN_VARIABLE}.",
                code="admin_key_required",
            )
        said = "Your sign-in has ended. Sign in again" if token else "Sign in first"
        raise Unauthorized(f"{said}, at /console/login or with POST /api/login.")

    def check_origin(self, request: Request) -> None:
        origin, host = request.headers.get("origin"), request.headers.get("host", "").lower()
        own = (
            f"http://{host}",
            f"https://{host}",
            f"{self._public.scheme}://{self._public.netloc}",
        )
        # The browser's own header is right even behind a proxy that changes the Host.
        same = request.headers.get("sec-fetch-site") == "same-origin"
        if not (origin is None or same or origin.lower() in own):
            raise Forbidden(
                f"Pages from '{origin[:200]}' may not use the console. If that is its address, "
                "set url under [console]."
            )

    def is_secure(self, request: Request) -> bool:
        if origin := request.headers.get("origin"):
            return origin.startswith("https:")
        return request.headers.get("x-forwarded-proto", self._public.scheme).startswith("https")

    def check_password(self, request: Request, typed_name: str, password: str) -> tuple[User, str]:
        """Returns the user and the hash that matched, or raises `Unauthorized`."""
        name = plain_name(typed_name) or ""
        user = self.users.named(name)
        known = self.users.password_hash(user.id if user else "")
        address, browser = request.scope["client"][0], _known_browser(request, known)
        attempt = Attempt(f"{name} {known}", address, self.users.passwords_digest(), browser)
        with self._throttle.counting(attempt):
            if not is_password(password, known) or not user or not known or user.disabled:
                raise Unauthorized(_WRONG, code="wrong_password")
        return user, known

    def sign_in(self, request: Request, name: str, password: str) -> NewSession:
        user, known = self.check_password(request, name, password)
        token = TOKEN_PREFIX + secrets.token_urlsafe()
        if not self.users.begin_session(_digest(token), self._expiry(), user.id, known):
            raise Unauthorized(_WRONG, code="wrong_password")
        return NewSession(token, _as_principal(user, _csrf_token(token)), _browser_cookie(known))

    def sign_in_with_key(self, request: Request, key: str) -> NewSession:
        address, browser = request.scope["client"][0], _known_browser(request, self._key)
        with self._throttle.counting(Attempt(_KEY_HOLDER, address, browser=browser)):
            if not (self._key and hmac.compare_digest(_digest(key.strip()), _digest(self._key))):
                raise Unauthorized(f"That is not this server's {ADMIN_VARIABLE}.", param="key")
        token = TOKEN_PREFIX + secrets.token_urlsafe()
        self.users.begin_session(self._key_digest(token), self._expiry(), None, None)
        return NewSession(
            token, _as_principal(None, _csrf_token(token)), _browser_cookie(self._key)
        )

    def sign_out(self, request: Request) -> None:
        token, _ = _token(request)
        for digest in (_digest(token), self._key_digest(token)):
            self.users.end_session(digest)

    def set_password(self, request: Request, user_id: str, password_hash: str) -> None:
        """Ends every session of that user but the one that asks."""
        self.users.set_password(user_id, password_hash, sparing=_digest(_token(request)[0]))

    def _principal(self, token: str, in_cookie: bool) -> Principal | None:
        user = self.users.in_session(_digest(token))
        if user or (self._key and self.users.is_key_session(self._key_digest(token))):
            return _as_principal(user, _csrf_token(token) if in_cookie else None)
        return None

    def _key_digest(self, token: str) -> str:
        """Depends on the admin key, so that changing the key ends the sessions made with it."""
        return hmac.new((self._key or "").encode(), token.encode(), "sha256").hexdigest()

    def _expiry(self) -> float:
        return time.time() + self.lifetime_s


def _token(request: Request) -> tuple[str, bool]:
    """Returns the session token, which is empty if there is none, and whether it is the
    cookie's.
    """
    for offered in offered_keys(request.headers):
        if offered.startswith(TOKEN_PREFIX):
            return offered, False
    return request.cookies.get(COOKIE, ""), True


def _browser_cookie(secret: str, id: str | None = None) -> str:
    """`secret` is the password's hash or the admin key, so the cookie is void once that changes."""
    id = id or secrets.token_hex(8)
    return f"{id}.{hmac.new(secret.encode(), f'browser {id}'.encode(), 'sha256').hexdigest()}"


def _known_browser(request: Request, secret: str | None) -> str | None:
    """Returns the browser's id, if it has the cookie of an earlier sign-in with this secret."""
    cookie = request.cookies.get(BROWSER_COOKIE, "")
    id = cookie.partition(".")[0]
    if secret and hmac.compare_digest(cookie.encode(), _browser_cookie(secret, id).encode()):
        return id
    return None


def _as_principal(user: User | None, csrf_token: str | None) -> Principal:
    if user is None:
        return Principal(id=None, name=_KEY_HOLDER, admin=True, csrf_token=csrf_token)
    return Principal(id=user.id, name=user.name, admin=user.admin, csrf_token=csrf_token)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()


def _csrf_token(token: str) -> str:
    return hmac.new(token.encode(), b"csrf", "sha256").hexdigest()


def _check_csrf(request: Request, token: str) -> None:
    sent = request.headers.get("x-csrf-token", "")
    if not hmac.compare_digest(sent.encode(), _csrf_token(token).encode()):
        raise Forbidden(
            "This page is from an earlier sign-in. Reload it. A script sends its token as a "
            "bearer token, or its cookie with x-csrf-token.",
            code="csrf_failed",
        )
