"""Opens the SQLite or PostgreSQL database, and turns its failures into errors with remedies."""

import contextlib
import fcntl
import logging
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.install_hints import install_line
from tokenrig.store.schema import bring_up_to_date, is_up_to_date

URL_VARIABLE = "TOKENRIG_DATABASE_URL"
_EXAMPLES = "postgresql://user:password@host/name or sqlite:////data/runs.db"

# Without these, a host that vanishes blocks a call for many minutes. The URL's query overrides
# them.
_POSTGRES_DEFAULTS = {
    "fallback_application_name": "tokenrig",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "20000",
}
# SQLSTATE prefixes: a broken connection, a server that is stopping or starting, too many clients.
_UNAVAILABLE_STATES = ("08", "57P", "53300")
# A wait for a lock that timed out, and a deadlock.
_BUSY_STATES = ("55P03", "40P01")

_PATIENCE_S = 8
INSUFFICIENT_STORAGE = 507


def database_url(home: Path) -> sa.URL:
    if not (typed := os.environ.get(URL_VARIABLE)):
        return sa.URL.create("sqlite", database=str(home / "tokenrig.db"))
    try:
        url = sa.make_url(typed)
    except (sa.exc.ArgumentError, ValueError):
        raise _malformed_url() from None
    kind = url.drivername.partition("+")[0]
    if kind == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InvalidInput(f"{URL_VARIABLE} must name a file, as in sqlite:////data/runs.db.")
        return url
    if kind not in ("postgres", "postgresql"):
        raise _malformed_url()
    # Part of the password would be taken for the host, which errors name.
    if typed.count("@") > 1 or "password=" in (url.password or ""):
        raise InvalidInput(f"In {URL_VARIABLE}, write an @ in the user or the password as %40.")
    return url.set(drivername="postgresql+psycopg")


def _malformed_url() -> InvalidInput:
    return InvalidInput(f"{URL_VARIABLE} is not a URL such as {_EXAMPLES}.")


def _postgres_engine(url: sa.URL, patience_s: float) -> sa.Engine:
    try:
        engine = sa.create_engine(
            url.set(query={**_POSTGRES_DEFAULTS, **url.query, "client_encoding": "utf8"}),
            # Whoever has waited for a lock must see what its holder wrote.
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            hide_parameters=True,
            pool_logging_name="tokenrig",
        )
    except ImportError:
        raise InvalidInput(
            f"{URL_VARIABLE} names PostgreSQL, which needs psycopg. {install_line('postgres')}"
        ) from None

    def configure(connection: Any, _: object) -> None:
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            raise InvalidInput(
                f"The database {_redacted(url)} is in {encoding}, which can't hold every reply. "
                "Make one with: createdb --encoding UTF8 --template template0 NAME"
            )
        connection.execute(f"SET lock_timeout = {round(1000 * patience_s)}")
        connection.commit()

    sa.event.listen(engine, "connect", configure)
    sa.event.listen(engine, "handle_error", _drop_if_lost)
    for name in ("psycopg", "sqlalchemy.pool.impl.QueuePool.tokenrig"):
        logging.getLogger(name).addFilter(_is_worth_logging)
    return engine


def _drop_if_lost(context: sa.engine.ExceptionContext) -> None:
    """A connection that is lost during a batch can look healthy, and would be asked to
    roll back.
    """
    error = context.sqlalchemy_exception
    if isinstance(error, sa.exc.DBAPIError) and _is_unavailable(error):
        context.is_disconnect = True


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops the drivers' complaints about cleaning up a lost connection, which is raised anyway."""
    return not str(record.msg).startswith(("error ignored", "Error closing cursor"))


def _redacted(url: sa.URL) -> str:
    """Returns the URL without its password, and without its query, which may hold one too."""
    place = sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
    return place.render_as_string()


def _is_unavailable(error: sa.exc.DBAPIError) -> bool:
    if (state := getattr(error.orig, "sqlstate", None)) is None:
        return error.connection_invalidated or isinstance(error, sa.exc.OperationalError)
    return error.connection_invalidated or state.startswith(_UNAVAILABLE_STATES)


def _is_busy(error: sa.exc.DBAPIError) -> bool:
    return getattr(error.orig, "sqlstate", None) in _BUSY_STATES


class StoreError(TokenrigError):
    pass


class StoreBusy(StoreError):
    """Another writer kept the database for too long. Trying later may work."""


class StoreUnavailable(StoreBusy):
    """The database's server can't be reached. A commit that was under way may have happened."""

    status = 503
    default_code = "database_unavailable"


class Database:
    def __init__(self, home: Path, *, alone: bool = False, read_only: bool = False) -> None:
        """Opens the database and migrates it to the newest schema.

        With `alone`, SQLite is locked against other processes, and can then be read on a full disk.
        With `read_only`, nothing is written in `home`, to SQLite's file or beside it.
        """
        url = database_url(home)
        self._is_file = url.get_backend_name() == "sqlite"
        self._display_name = url.database if self._is_file else _redacted(url)
        # The folder of SQLite's file. None for PostgreSQL.
        self.folder = Path(str(url.database)).resolve().parent if self._is_file else None
        # When this process last found the database unreachable, in seconds since 1970.
        self.away_at = 0.0
        self._cleanup = contextlib.ExitStack()
        try:
            self._engine = (
                _file_engine(url, alone) if self._is_file else _postgres_engine(url, _PATIENCE_S)
            )
        except (sa.exc.ArgumentError, ValueError, ImportError):
            raise _malformed_url() from None
        try:
            if not read_only:
                self._open_for_writing(home, Path(str(url.database)))
            elif self._is_file:
                self._open_for_reading(Path(str(url.database)).resolve())
            else:
                self._bring_up_to_date()
        except OSError as error:
            self.close()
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
            busy = f"Every connection to the database {self._display_name} is in use. Try again."
            raise StoreBusy(busy) from None

    def close(self) -> None:
        self._engine.dispose()
        self._cleanup.close()

    def _open_for_writing(self, home: Path, file: Path) -> None:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (home / "schema.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._is_file:
                _create_private(file)
            self._bring_up_to_date()

    def _open_for_reading(self, file: Path) -> None:
        """A store that is missing or has an older schema is brought up to date in a copy."""
        if file.exists():
            self._engine = _reading_engine(file)
            with self.transaction() as connection:
                if is_up_to_date(connection):
                    return
            self._engine.dispose()
        copy = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / file.name
        for suffix in ("", "-wal"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{file}{suffix}", f"{copy}{suffix}")
        self._engine = _file_engine(sa.URL.create("sqlite", database=str(copy)), alone=False)
        self._bring_up_to_date()
        self._engine.dispose()
        # A change to the copy would seem to succeed, and be lost.
        self._engine = _reading_engine(copy)

    def _bring_up_to_date(self) -> None:
        with self.transaction() as connection:
            bring_up_to_date(connection)

    def _explained(self, error: sa.exc.DBAPIError) -> StoreError:
        cause = str(error.orig).partition("\n")[0].rstrip(".")
        said = f"Cannot use the database {self._display_name}: {cause}."
        name = getattr(error.orig, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY") or _is_busy(error):
            return StoreBusy(f"{said} Close the program that is writing to it.")
        if self._is_file:
            remedy = "Check the disk's free space"
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                remedy = "Restore it from a backup"
            elif name.startswith("SQLITE_READONLY"):
                remedy = "Make it and its folder writable"
            failure = StoreError(
                f"{said} {remedy}, or choose another place with TOKENRIG_HOME or {URL_VARIABLE}."
            )
            if name == "SQLITE_FULL":
                failure.status = INSUFFICIENT_STORAGE
            return failure
        if _is_unavailable(error):
            self.away_at = time.time()
            return StoreUnavailable(f"{said} Check that PostgreSQL is running, and {URL_VARIABLE}.")
        return StoreError(
            f"{said} Check its free space, and that {URL_VARIABLE} names a database for tokenrig "
            "alone, which that user owns."
        )


def _create_private(path: Path) -> None:
    """Only the owner may read the file, as it holds prompts. SQLite reports any failure later."""
    with contextlib.suppress(OSError):
        path.touch(0o600, exist_ok=False)


def _file_engine(url: sa.URL, alone: bool) -> sa.Engine:
    pool = sa.StaticPool if alone else sa.QueuePool
    engine = sa.create_engine(url, connect_args={"timeout": _PATIENCE_S}, poolclass=pool)
    if alone:
        sa.event.listen(engine, "connect", _lock_out_others)
    sa.event.listen(engine, "connect", _configure)
    return engine


def _reading_engine(file: Path) -> sa.Engine:
    """Opens a file without creating the -shm index that SQLite normally needs to read its log."""
    has_log, has_index = (Path(f"{file}-{suffix}").exists() for suffix in ("wal", "shm"))
    if not has_log:
        options = {"immutable": "1"}
    elif has_index:
        options = {"mode": "ro"}
    else:
        # In exclusive mode the index is kept in memory. This VFS does without the write lock.
        options = {"mode": "ro", "vfs": "unix-none"}
    url = sa.URL.create("sqlite", database=file.as_uri(), query={"uri": "true", **options})
    return _file_engine(url, alone="vfs" in options)


def _lock_out_others(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # With a write-ahead log this survives any crash of ours, and waits for the disk far less.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")
