"""Users and their sessions."""

import contextlib
import hashlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import sqlalchemy as sa

from tokenrig.core.errors import Conflict
from tokenrig.store.database import Database
from tokenrig.store.schema import take_write_lock
from tokenrig.store.store_probe import CLOSED_MARK, users_signal
from tokenrig.store.tables import sessions, users

_ACTIVE_ADMIN = sa.and_(users.c.admin, ~users.c.disabled)
_IS_CLOSED_MARK = sessions.c.digest == CLOSED_MARK
# Expired rows are swept away, and the mark must stay.
_NEVER = 1e18


class User(msgspec.Struct, frozen=True):
    id: str
    name: str
    admin: bool
    disabled: bool
    # Seconds since 1970.
    created_at: float


_SHOWN = sa.select(*(users.c[name] for name in User.__struct_fields__))


class UserStore:
    def __init__(self, database: Database, home: Path) -> None:
        self._transaction, self._signal = database.transaction, users_signal(home)

    def all(self) -> list[User]:
        return self._where(sa.true())

    def any(self) -> bool:
        with self._transaction() as connection:
            return bool(connection.scalar(sa.select(users.select().exists())))

    def is_closed(self) -> bool:
        """Whether there is a user, or there was one and nobody has called `reopen` since."""
        closed = users.select().exists() | sessions.select().where(_IS_CLOSED_MARK).exists()
        with self._transaction() as connection:
            return bool(connection.scalar(sa.select(closed)))

    def get(self, id: str) -> User | None:
        return next(iter(self._where(users.c.id == id)), None)

    def named(self, name: str) -> User | None:
        return next(iter(self._where(users.c.name == name)), None)

    def password_hash(self, id: str) -> str | None:
        query = sa.select(users.c.password_hash).where(users.c.id == id)
        with self._transaction() as connection:
            found: str | None = connection.scalar(query)
        return found

    def passwords_digest(self) -> str:
        """Returns a value that changes whenever any process sets a password."""
        query = sa.select(users.c.password_hash).order_by(users.c.id)
        with self._transaction() as connection:
            return hashlib.sha256("".join(connection.scalars(query)).encode()).hexdigest()

    def add(self, name: str, password_hash: str, *, admin: bool) -> User:
        """Adds a user. The first user is always an admin."""
        id = secrets.token_hex(6)
        row = {"id": id, "name": name, "disabled": False, "created_at": time.time()}
        role = admin or ~sa.select(users.alias().c.id).exists()
        with self._changing() as connection:
            try:
                adding = users.insert().values(**row, password_hash=password_hash, admin=role)
                connection.execute(adding)
            except sa.exc.IntegrityError:
                taken = f"There is a user '{name}' already. Choose another name."
                raise Conflict(taken, param="name") from None
            added = User(*connection.execute(_SHOWN.where(users.c.id == id)).one())
        self._announce()
        return added

    def change(self, id: str, flags: dict[str, bool], *, keep_an_admin: bool) -> None:
        """`flags` are `admin` and `disabled`."""
        with self._changing(keep_an_admin) as connection:
            connection.execute(users.update().where(users.c.id == id).values(flags))
            if flags.get("disabled"):
                connection.execute(sessions.delete().where(sessions.c.user_id == id))

    def set_password(self, id: str, password_hash: str, *, sparing: str = "") -> None:
        """Also ends the user's sessions, except the one whose digest is `sparing`."""
        others = sa.and_(sessions.c.user_id == id, sessions.c.digest != sparing)
        with self._changing() as connection:
            connection.execute(
                users.update().where(users.c.id == id).values(password_hash=password_hash)
            )
            connection.execute(sessions.delete().where(others))

    def remove(self, id: str, *, keep_an_admin: bool) -> None:
        """Removes a user. Servers still require a sign-in afterwards, even if no user is left."""
        with self._changing(keep_an_admin) as connection:
            connection.execute(
                sessions.delete().where(_IS_CLOSED_MARK | (sessions.c.user_id == id))
            )
            connection.execute(users.delete().where(users.c.id == id))
            connection.execute(sessions.insert().values(digest=CLOSED_MARK, expires_at=_NEVER))
        self._announce()

    def reopen(self) -> None:
        """Lets a server on loopback that has no key take any local caller for an admin again."""
        with self._changing() as connection:
            if connection.execute(_SHOWN).first() is not None:
                raise Conflict(
                    "A server that has users can't be open. Remove each one first, with: "
                    "tokenrig users rm NAME"
                )
            connection.execute(sessions.delete().where(_IS_CLOSED_MARK))
        self._announce()

    def begin_session(
        self, digest: str, expires_at: float, user_id: str | None, checked_hash: str | None
    ) -> bool:
        """Returns False if the user was changed or removed while the password was being checked."""
        current = sa.select(users.c.password_hash).where(users.c.id == user_id, ~users.c.disabled)
        with self._changing() as connection:
            connection.execute(sessions.delete().where(sessions.c.expires_at < time.time()))
            if connection.scalar(current) != checked_hash:
                return False
            row = {"digest": digest, "user_id": user_id, "expires_at": expires_at}
            connection.execute(sessions.insert().values(row))
        return True

    def in_session(self, digest: str) -> User | None:
        owner = sa.select(sessions.c.user_id).where(_live(digest))
        return next(iter(self._where(users.c.id.in_(owner) & ~users.c.disabled)), None)

    def is_key_session(self, digest: str) -> bool:
        query = sessions.select().where(_live(digest), sessions.c.user_id.is_(None))
        with self._transaction() as connection:
            return connection.execute(query).first() is not None

    def end_session(self, digest: str) -> None:
        with self._transaction() as connection:
            connection.execute(sessions.delete().where(sessions.c.digest == digest))

    @contextlib.contextmanager
    def _changing(self, keep_an_admin: bool = False) -> Iterator[sa.Connection]:
        """Serializes changes, or two admins could remove each other, and two users both
        be first.
        """
        admins = _SHOWN.where(_ACTIVE_ADMIN)
        with self._transaction() as connection:
            take_write_lock(connection)
            must_keep = keep_an_admin and connection.execute(admins).first() is not None
            yield connection
            if must_keep and connection.execute(admins).first() is None:
                raise Conflict("This is the only active admin. Make someone else an admin first.")

    def _where(self, condition: sa.ColumnElement[bool]) -> list[User]:
        with self._transaction() as connection:
            found = [User(*row) for row in connection.execute(_SHOWN.where(condition))]
        # PostgreSQL would sort by its server's locale.
        return sorted(found, key=lambda user: user.name)

    def _announce(self) -> None:
        """Tells servers on this machine at once. If that fails, they still find out
        within seconds.
        """
        temporary = self._signal.with_suffix(f".{secrets.token_hex(4)}")
        with contextlib.suppress(OSError):
            temporary.touch()
            temporary.replace(self._signal)


def _live(digest: str) -> sa.ColumnElement[bool]:
    return sa.and_(sessions.c.digest == digest, sessions.c.expires_at > time.time())
