"""Finds and opens the database, and explains its failures."""

import contextlib
import fcntl
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from tokenrig.core.errors import TokenrigError
from tokenrig.store import postgres
from tokenrig.store.address import URL_VARIABLE, database_url, malformed
from tokenrig.store.schema import bring_up_to_date

_PATIENCE_S = 8


class StoreError(TokenrigError):
    pass


class StoreBusy(StoreError):
    """Another writer kept the database for too long. Trying later may work."""


class StoreAway(StoreBusy):
    """The database's server can't be reached. A commit that was under way may have happened."""

    status = 503
    default_code = "database_unavailable"


class Database:
    def __init__(self, home: Path, *, alone: bool = False) -> None:
        """`alone` keeps others out of SQLite, which then needs no room on the disk to read."""
        url = database_url(home)
        self._is_file = url.get_backend_name() == "sqlite"
        self._shown = url.database if self._is_file else postgres.shown(url)
        # When this process last found it away, in seconds since 1970.
        self.away_at = 0.0
        try:
            self._engine = (
                _file_engine(url, alone)
                if self._is_file
                else postgres.create_engine(url, _PATIENCE_S)
            )
        except (sa.exc.ArgumentError, ValueError, ImportError):
            raise malformed() from None
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (home / "schema.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if self._is_file:
                    _create_private(Path(str(url.database)))
                with self.transaction() as connection:
                    bring_up_to_date(connection)
        except OSError as error:
            raise StoreError(
                f"Cannot keep runs in {home}: {error.strerror}. Set TOKENRIG_HOME to a folder "
                "that you may write to."
            ) from None
        except TokenrigError:
            self.close()
            raise

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise self._explained(error) from None
        except sa.exc.TimeoutError:
            busy = f"Every connection to the database {self._shown} is in use. Try again."
            raise StoreBusy(busy) from None

    def close(self) -> None:
        self._engine.dispose()

    def _explained(self, error: sa.exc.DBAPIError) -> StoreError:
        cause = str(error.orig).partition("\n")[0].rstrip(".")
        said = f"Cannot use the database {self._shown}: {cause}."
        is_locked = getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")
        if is_locked or postgres.is_busy(error):
            return StoreBusy(f"{said} Close the program that is writing to it.")
        if self._is_file:
            return StoreError(
                f"{said} Check the disk's free space, or choose another place with TOKENRIG_HOME "
                f"or {URL_VARIABLE}."
            )
        if postgres.is_away(error):
            self.away_at = time.time()
            return StoreAway(f"{said} Check that PostgreSQL is running, and {URL_VARIABLE}.")
        return StoreError(
            f"{said} Check its free space, and that {URL_VARIABLE} names a database for tokenrig "
            "alone, which that user owns."
        )


def _create_private(path: Path) -> None:
    """It holds prompts and replies. If it can't be made, SQLite will say why."""
    with contextlib.suppress(OSError):
        path.touch(0o600, exist_ok=False)


def _file_engine(url: sa.URL, alone: bool) -> sa.Engine:
    pool = sa.StaticPool if alone else sa.QueuePool
    engine = sa.create_engine(url, connect_args={"timeout": _PATIENCE_S}, poolclass=pool)
    if alone:
        sa.event.listen(engine, "connect", _lock_out_others)
    sa.event.listen(engine, "connect", _configure)
    return engine


def _lock_out_others(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # With a write-ahead log this survives any crash of ours, and waits for the disk far less.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")
