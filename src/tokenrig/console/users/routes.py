"""Signing in and out, and one's own account."""

import math
import re
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tokenrig.console.context_person import Person
from tokenrig.console.rendering import Page
from tokenrig.console.route import Route, Shape
from tokenrig.console.router import LOGIN_PAGE
from tokenrig.console.users.credentials import SHORTEST_PASSWORD, hash_password, plain_name
from tokenrig.console.users.sessions import BROWSER_COOKIE, Sessions
from tokenrig.core.errors import Conflict, Forbidden, InvalidInput, Unauthorized
from tokenrig.server.console_messages import COOKIE
from tokenrig.server.responses import json_response

_OWN_PAGE = re.compile(r"/(console/(?!login)[\w/.-]*)?(\?[!-~]*)?", re.ASCII)
_BROWSER_KNOWN_S = 365 * 24 * 3600


class Credentials(Shape, frozen=True):
    """A name and a password, or else the server's admin key."""

    name: str = ""
    password: str = ""
    key: str = ""


class SignIn(msgspec.Struct, frozen=True):
    token: str
    expires_in_s: float
    person: Person


class OwnPassword(Shape, frozen=True):
    current: str
    password: str


class SignOut(msgspec.Struct, frozen=True):
    signed_out: bool = True


class Login:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def routes(self) -> list[Route]:
        return [
            Route("GET", LOGIN_PAGE, self.login_page, "anyone"),
            Route("GET", "/console/account", self.account_page, "user"),
            Route("POST", "/api/login", self.login, "anyone"),
            Route("POST", "/api/logout", self.logout, "user"),
            Route("GET", "/api/me", self.me, "user"),
            Route("PUT", "/api/me/password", self.change_password, "user"),
        ]

    def login_page(self, request: Request) -> Page | Response:
        asked, sessions = request.query_params, self._sessions
        wanted = asked.get("next", "/")
        wanted = wanted if _OWN_PAGE.fullmatch(wanted) else "/"
        try:
            sessions.identify(request)
        except (Unauthorized, Forbidden):
            has_users = sessions.users.any()
            context = {
                # Braces would be filled in from the reply, which holds the token.
                "next": wanted.replace("{", "%7B"),
                "has_users": has_users,
                "takes_key": sessions.takes_key,
                "with_key": sessions.takes_key and (not has_users or asked.get("with") == "key"),
                "added": plain_name(asked.get("added", "")),
            }
            return Page("users/login.html", context)
        return RedirectResponse(wanted, 303)

    def account_page(self) -> Page:
        return Page("users/account.html", {"shortest": SHORTEST_PASSWORD})

    def login(self, request: Request, body: Credentials) -> Annotated[Response, SignIn]:
        """Sign in. A browser gets a cookie, and a script sends the token as a bearer token."""
        sessions = self._sessions
        sessions.check_origin(request)
        if bool(body.key) == bool(body.name or body.password):
            raise InvalidInput("Give a name and a password, or else the admin key.")
        if body.key:
            token, person, browser = sessions.sign_in_with_key(request, body.key)
        else:
            token, person, browser = sessions.sign_in(request, body.name, body.password)
        response = json_response(SignIn(token, sessions.lifetime_s, person))
        age, secure = math.ceil(sessions.lifetime_s), sessions.is_secure(request)
        # Lax, so that a link in a notification opens its page. No GET changes anything.
        response.set_cookie(COOKIE, token, age, secure=secure, httponly=True, samesite="lax")
        response.set_cookie(
            BROWSER_COOKIE, browser, _BROWSER_KNOWN_S, path="/api", secure=secure, httponly=True
        )
        return response

    def logout(self, request: Request) -> Annotated[Response, SignOut]:
        """End this session."""
        self._sessions.sign_out(request)
        response = json_response(SignOut())
        response.delete_cookie(COOKIE, httponly=True)
        return response

    def me(self, person: Person) -> Person:
        """Tell who is asking."""
        return person

    def change_password(self, request: Request, person: Person, body: OwnPassword) -> Person:
        """Change your own password, and end your other sessions."""
        if person.id is None:
            raise Conflict("You are not signed in as a user, so you have no password.")
        try:
            self._sessions.check_password(request, person.name, body.current)
        except Unauthorized:
            raise InvalidInput("That is not your current password.", param="current") from None
        self._sessions.set_password(request, person.id, hash_password(body.password))
        return person
