"""What is special to PostgreSQL: how to connect, and what its errors mean."""

import logging
from typing import Any

import sqlalchemy as sa

from tokenrig.core.errors import InvalidInput
from tokenrig.core.extras import install_line
from tokenrig.store.database_address import URL_VARIABLE

# The URL's query overrides them. Without these, a host that vanishes holds a call for many minutes.
_DEFAULTS = {
    "fallback_application_name": "tokenrig",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "20000",
}
# The starts of SQLSTATEs: a broken connection, a server that stops or starts, too many clients.
_AWAY = ("08", "57P", "53300")
# A wait for a lock that timed out, and a deadlock.
_BUSY = ("55P03", "40P01")


def create_engine(url: sa.URL, patience_s: float) -> sa.Engine:
    try:
        engine = sa.create_engine(
            url.set(query={**_DEFAULTS, **url.query, "client_encoding": "utf8"}),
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
                f"The database {shown(url)} is in {encoding}, which can't hold every reply. "
                "Make one with: createdb --encoding UTF8 --template template0 NAME"
            )
        connection.execute(f"SET lock_timeout = {round(1000 * patience_s)}")
        connection.commit()

    sa.event.listen(engine, "connect", configure)
    sa.event.listen(engine, "handle_error", _drop_if_lost)
    for name in ("psycopg", "sqlalchemy.pool.impl.QueuePool.tokenrig"):
        logging.getLogger(name).addFilter(_is_news)
    return engine


def _drop_if_lost(context: sa.engine.ExceptionContext) -> None:
    """One that is lost within a batch can look sound, and would be asked to roll back."""
    error = context.sqlalchemy_exception
    if isinstance(error, sa.exc.DBAPIError) and is_away(error):
        context.is_disconnect = True


def _is_news(record: logging.LogRecord) -> bool:
    """Besides raising for a lost connection, they log that they could not tidy it up."""
    return not str(record.msg).startswith(("error ignored", "Error closing cursor"))


def shown(url: sa.URL) -> str:
    """Without the query, which may hold a password too."""
    place = sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
    return place.render_as_string()


def is_away(error: sa.exc.DBAPIError) -> bool:
    if (state := getattr(error.orig, "sqlstate", None)) is None:
        return error.connection_invalidated or isinstance(error, sa.exc.OperationalError)
    return error.connection_invalidated or state.startswith(_AWAY)


def is_busy(error: sa.exc.DBAPIError) -> bool:
    return getattr(error.orig, "sqlstate", None) in _BUSY
