"""The pages and calls for signing in, for one's own account, and for admins to manage users."""

import math
import re
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tokenrig.console.context import Principal
from tokenrig.console.rendering import Page
from tokenrig.console.route import RequestSchema, Route
from tokenrig.console.router import LOGIN_PAGE
from tokenrig.console.users.credentials import (
    SHORTEST_PASSWORD,
    checked_name,
    hash_password,
    plain_name,
)
from tokenrig.console.users.sessions import BROWSER_COOKIE, Sessions
from tokenrig.core.errors import Conflict, Forbidden, InvalidInput, NotFound, Unauthorized
from tokenrig.server.console_messages import COOKIE
from tokenrig.server.responses import json_response
from tokenrig.store.users import User

_OWN_PAGE = re.compile(r"/(console/(?!login)[\w/.-]*)?(\?[!-~]*)?", re.ASCII)
_BROWSER_KNOWN_S = 365 * 24 * 3600


class Credentials(RequestSchema, frozen=True):
    """A name and a password, or else the server's admin key."""

    name: str = ""
    password: str = ""
    key: str = ""


class SignIn(msgspec.Struct, frozen=True):
    token: str
    expires_in_s: float
    person: Principal


class OwnPassword(RequestSchema, frozen=True):
    current: str
    password: str


class SignOut(msgspec.Struct, frozen=True):
    signed_out: bool = True


class LoginRoutes:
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
            variables = {
                # Braces would be filled in from the reply, which holds the token.
                "next": wanted.replace("{", "%7B"),
                "has_users": has_users,
                "takes_key": sessions.takes_key,
                "with_key": sessions.takes_key and (not has_users or asked.get("with") == "key"),
                "added": plain_name(asked.get("added", "")),
            }
            return Page("users/login.html", variables)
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
            token, principal, browser = sessions.sign_in_with_key(request, body.key)
        else:
            token, principal, browser = sessions.sign_in(request, body.name, body.password)
        response = json_response(SignIn(token, sessions.lifetime_s, principal))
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

    def me(self, principal: Principal) -> Principal:
        """Tell who is asking."""
        return principal

    def change_password(
        self, request: Request, principal: Principal, body: OwnPassword
    ) -> Principal:
        """Change your own password, and end your other sessions."""
        if principal.id is None:
            raise Conflict("You are not signed in as a user, so you have no password.")
        try:
            self._sessions.check_password(request, principal.name, body.current)
        except Unauthorized:
            raise InvalidInput("That is not your current password.", param="current") from None
        self._sessions.set_password(request, principal.id, hash_password(body.password))
        return principal


class NewUser(RequestSchema, frozen=True):
    name: str
    password: str
    admin: bool = False


class UserChange(RequestSchema, frozen=True):
    """What is left out stays as it is."""

    admin: bool | None = None
    disabled: bool | None = None
    password: str | None = None


class UserList(msgspec.Struct, frozen=True):
    users: list[User]


class UserRoutes:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._users = sessions, sessions.users

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/console/users", self.list_page),
            Route("GET", "/console/users/{user_id}", self.user_page),
            Route("GET", "/api/users", self.list_users),
            Route("POST", "/api/users", self.add),
            Route("GET", "/api/users/{user_id}", self.get),
            Route("PUT", "/api/users/{user_id}", self.change),
            Route("DELETE", "/api/users/{user_id}", self.remove),
        ]

    def list_page(self) -> Page:
        return Page("users/list.html", {"users": self._users.all(), "shortest": SHORTEST_PASSWORD})

    def user_page(self, user_id: str) -> Page:
        return Page("users/user.html", {"user": self.get(user_id), "shortest": SHORTEST_PASSWORD})

    def list_users(self) -> UserList:
        """List the users."""
        return UserList(self._users.all())

    def add(self, body: NewUser) -> User:
        """Add a user. The first is an admin, and from then on everyone signs in."""
        name = checked_name(body.name)
        return self._users.add(name, hash_password(body.password), admin=body.admin)

    def get(self, user_id: str) -> User:
        """Give one user."""
        if (user := self._users.get(user_id)) is None:
            raise NotFound("There is no such user.")
        return user

    def change(self, request: Request, user_id: str, body: UserChange) -> User:
        """Change a user's role or password, or disable them. The last two end their sessions."""
        self.get(user_id)
        password_hash = None if body.password is None else hash_password(body.password)
        asked = {"admin": body.admin, "disabled": body.disabled}
        if flags := {name: value for name, value in asked.items() if value is not None}:
            self._users.change(user_id, flags, keep_an_admin=True)
        if password_hash is not None:
            self._sessions.set_password(request, user_id, password_hash)
        return self.get(user_id)

    def remove(self, user_id: str) -> User:
        """Remove a user. Their tests and runs stay, for admins to see."""
        user = self.get(user_id)
        self._users.remove(user_id, keep_an_admin=True)
        return user
