"""Tells the server whether the database has users or unfinished runs.

A plain SQLite file is read without SQLAlchemy, which keeps that import out of the server.
"""

import contextlib
import os
import re
import sqlite3
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tokenrig.core.errors import TokenrigError

if TYPE_CHECKING:
    from tokenrig.store.database import Database

_PLAIN_SQLITE = re.compile(r"sqlite(?:\+pysqlite)?:///(?!:memory:)([^?%]+)")
_PATIENCE_S = 8
_ANY_USER = "SELECT 1 FROM users LIMIT 1"
# Removing a user leaves a row with this digest in `sessions`, and only `tokenrig users open` takes
# it out. No token has such a digest. As a row it is shared by every server of the database, it is
# in every backup, and it needs no new schema, which older releases could not open.
CLOSED_MARK = "closed"
_HAD_USER = f"SELECT 1 FROM sessions WHERE digest = '{CLOSED_MARK}'"
_ANY_JOB = (
    "SELECT 1 FROM jobs JOIN runs ON runs.id = jobs.run_id "
    "WHERE runs.status IN ('queued', 'running') LIMIT 1"
)


class StoreStatus(NamedTuple):
    has_users: bool = False
    # Whether any run from the console is queued or running.
    has_work: bool = False
    # A user has been removed, and nobody has opened the server since.
    had_users: bool = False

    @property
    def is_closed(self) -> bool:
        return self.has_users or self.had_users


def users_signal(home: Path) -> Path:
    """Returns a file that is replaced when users come or go, so that a `stat` detects the
    change.
    """
    return home / "users.changed"


class StoreProbe:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._database: Database | None = None

    def look(self) -> StoreStatus:
        """A database that is missing, or that predates the console, has neither users nor work."""
        typed = os.environ.get("TOKENRIG_DATABASE_URL")
        if not typed:
            return _look_in_file(self._home / "tokenrig.db")
        if plain := _PLAIN_SQLITE.fullmatch(typed):
            return _look_in_file(Path(plain[1]).absolute())
        from tokenrig.store.database import Database

        self._database = self._database or Database(self._home)
        with self._database.transaction() as connection:
            tables = ("users", "jobs", "sessions")
            return _store_status(lambda sql: connection.exec_driver_sql(sql).first(), tables)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()


def _look_in_file(path: Path) -> StoreStatus:
    try:
        path.stat()
        try:
            return _read(f"{path.as_uri()}?mode=rw")
        except sqlite3.OperationalError as error:
            # On a full or read-only disk SQLite can't index its log. An empty log needs no index.
            log = Path(f"{path.resolve()}-wal")
            if "BUSY" in error.sqlite_errorname or (log.exists() and log.stat().st_size):
                raise
            return _read(f"{path.as_uri()}?immutable=1")
    except (FileNotFoundError, NotADirectoryError):
        return StoreStatus()
    except (OSError, sqlite3.Error) as error:
        raise TokenrigError(
            f"Cannot read the database {path}: {getattr(error, 'strerror', error)}. Repair it, or "
            "choose another place with TOKENRIG_HOME or TOKENRIG_DATABASE_URL."
        ) from None


def _read(uri: str) -> StoreStatus:
    with contextlib.closing(sqlite3.connect(uri, _PATIENCE_S, uri=True)) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
        return _store_status(lambda sql: connection.execute(sql).fetchone(), tables)


def _store_status(first_row: Callable[[str], object], tables: Collection[str]) -> StoreStatus:
    return StoreStatus(
        "users" in tables and first_row(_ANY_USER) is not None,
        "jobs" in tables and first_row(_ANY_JOB) is not None,
        # Read after the users, so that a removal in between is never taken for an open server.
        "sessions" in tables and first_row(_HAD_USER) is not None,
    )
