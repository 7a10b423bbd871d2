import contextlib
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.support.stored_runs import record, store_run
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.history import History
from tokenrig.store.database import Database
from tokenrig.store.schema import migrate
from tokenrig.store.tables import REVISION, metadata


def connected(url):
    return sa.create_engine(
        url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
    ).begin()


def test_the_migrations_build_the_schema_that_a_new_database_gets(url):
    with connected(url) as connection:
        migrate(connection)
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []
        for table in metadata.tables.values():
            key = sa.inspect(connection).get_pk_constraint(table.name)
            assert key["constrained_columns"] == table.primary_key.columns.keys()


def test_many_may_open_a_new_private_database_at_once(tmp_path):
    home = tmp_path / "odd ?#% name"
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: Database(home).close(), range(6)))
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert stat.S_IMODE((home / "tokenrig.db").stat().st_mode) == 0o600
    with contextlib.closing(sqlite3.connect(home / "tokenrig.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [(REVISION,)]


@pytest.mark.parametrize("revision", [None, "0001"])
def test_many_machines_may_create_or_migrate_at_once(postgres_url, tmp_path, monkeypatch, revision):
    if revision:
        with monkeypatch.context() as patch, connected(postgres_url) as connection:
            patch.setattr(command, "upgrade", lambda c, _, real=command.upgrade: real(c, revision))
            migrate(connection)
            assert MigrationContext.configure(connection).get_current_revision() == revision
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda number: Database(tmp_path / str(number)).close(), range(6)))
    with connected(postgres_url) as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []


def test_a_newer_postgresql_is_refused_and_left_as_it_is(postgres, postgres_url, home):
    Database(home).close()
    postgres.rows(postgres_url, "UPDATE alembic_version SET version_num = '9999'; DROP TABLE jobs")
    # A row's xmin changes with any write to it.
    state = (
        "SELECT xmin::text, version_num FROM alembic_version UNION "
        "SELECT xmin::text, relname FROM pg_class WHERE relnamespace = 'public'::regnamespace"
    )
    before = set(postgres.rows(postgres_url, state))
    with pytest.raises(TokenrigError, match="newer tokenrig"):
        Database(home)
    assert set(postgres.rows(postgres_url, state)) == before


def test_a_newer_file_is_refused_and_left_as_it_is(home):
    Database(home).close()
    with contextlib.closing(sqlite3.connect(home / "tokenrig.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    before = (home / "tokenrig.db").read_bytes()
    with pytest.raises(TokenrigError, match="newer tokenrig"):
        Database(home)
    assert (home / "tokenrig.db").read_bytes() == before


def test_a_file_that_is_no_database_is_named_and_kept(home):
    (home / "tokenrig.db").write_text("notes" * 100)
    with pytest.raises(TokenrigError, match=r"tokenrig\.db: file is not a database"):
        Database(home)
    assert (home / "tokenrig.db").read_text() == "notes" * 100


def test_another_database_is_used_by_its_url(home, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENRIG_DATABASE_URL", f"sqlite:///{tmp_path}/other.db")
    result = store_run([record(0, 0)])
    with History() as history:
        assert history.results() == [result]
    assert ((tmp_path / "other.db").exists(), (home / "tokenrig.db").exists()) == (True, False)


@pytest.mark.parametrize("url", ["hunter2", "nosuch://me:hunter2@host/db", "sqlite://"])
def test_a_wrong_url_is_refused_without_its_password(home, monkeypatch, url):
    monkeypatch.setenv("TOKENRIG_DATABASE_URL", url)
    with pytest.raises(InvalidInput, match="TOKENRIG_DATABASE_URL") as refusal:
        Database(home)
    assert "hunter2" not in refusal.value.message


def test_removing_a_run_gives_its_space_back(home):
    result = store_run([record(number, number, texts=("x" * 999,) * 9) for number in range(600)])
    full = (home / "tokenrig.db").stat().st_size
    with History() as history:
        history.remove(result)
    assert (home / "tokenrig.db").stat().st_size < full / 10
