"""What admins do with users."""

import msgspec
from starlette.requests import Request

from tokenrig.console.rendering import Page
from tokenrig.console.route import Route, Shape
from tokenrig.console.users.credentials import SHORTEST_PASSWORD, checked_name, hash_password
from tokenrig.console.users.sessions import Sessions
from tokenrig.core.errors import NotFound
from tokenrig.store.users import User


class NewUser(Shape, frozen=True):
    name: str
    password: str
    admin: bool = False


class UserChange(Shape, frozen=True):
    """What is left out stays as it is."""

    admin: bool | None = None
    disabled: bool | None = None
    password: str | None = None


class UserList(msgspec.Struct, frozen=True):
    users: list[User]


class UserAdmin:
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
