"""Creates or migrates the schema, and provides the lock that serializes writers."""

from pathlib import Path

import sqlalchemy as sa

from tokenrig.core.errors import TokenrigError
from tokenrig.store.tables import REVISION, metadata

_VERSION = sa.Table(
    "alembic_version",
    sa.MetaData(),
    sa.Column("version_num", sa.String(32), nullable=False),
    sa.PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)
# The key of PostgreSQL's advisory lock for migrations. Every release must use the same one.
_SCHEMA_LOCK = int.from_bytes(b"tokenrig")


def take_write_lock(connection: sa.Connection) -> None:
    """Makes other callers wait for our commit, in any database, by updating the version's row."""
    connection.execute(_VERSION.update().values(version_num=_VERSION.c.version_num))


def is_up_to_date(connection: sa.Connection) -> bool:
    return _revision(connection) == REVISION


def bring_up_to_date(connection: sa.Connection) -> None:
    """Creates or migrates the schema. The caller commits, and for SQLite holds the schema lock."""
    found = _revision(connection)
    if found == REVISION:
        return
    if connection.dialect.name == "postgresql":
        # Another machine may be migrating, which can take long.
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        if (found := _revision(connection)) == REVISION:
            return
    else:
        if found is None:
            # So that removing a run gives its space back. It can only be set on an empty file.
            connection.exec_driver_sql("PRAGMA auto_vacuum = FULL")
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        # Python's driver would commit each change of schema by itself.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    if found is not None:
        migrate(connection)
        return
    # Importing Alembic would hold up a first run. A test checks that both ways give one schema.
    metadata.create_all(connection, checkfirst=False)
    _VERSION.create(connection)
    connection.execute(_VERSION.insert().values(version_num=REVISION))


def migrate(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    folder = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError:
        raise TokenrigError(
            "The database was written by a newer tokenrig, or by another program. Upgrade "
            "tokenrig, or choose another with TOKENRIG_HOME or TOKENRIG_DATABASE_URL."
        ) from None


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(_VERSION.name):
        return None
    found: str | None = connection.scalar(sa.select(_VERSION.c.version_num))
    return found
