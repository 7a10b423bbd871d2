"""Connecting to PostgreSQL, and what is said when that fails."""

import contextlib
import sys

import psycopg
import pytest

from tests.support.postgres import PASSWORD
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.store.database import Database, StoreBusy, StoreUnavailable
from tokenrig.store.runs import RunStore
from tokenrig.store.store_probe import StoreProbe, StoreStatus
from tokenrig.store.users import UserStore


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg"])
def test_each_spelling_names_the_same_database(postgres_url, home, monkeypatch, scheme):
    with contextlib.closing(Database(home)) as database:
        UserStore(database, home).add("ada", "hash", admin=False)
    monkeypatch.setenv("TOKENRIG_DATABASE_URL", postgres_url.replace("postgresql", scheme, 1))
    with contextlib.closing(StoreProbe(home)) as store_probe:
        assert store_probe.look() == StoreStatus(has_users=True)
    assert not (home / "tokenrig.db").exists()


def test_removing_the_last_user_leaves_every_server_of_it_closed(postgres_url, home, tmp_path):
    with (
        contextlib.closing(Database(home)) as ours,
        contextlib.closing(StoreProbe(tmp_path)) as other,
    ):
        store = UserStore(ours, home)
        store.remove(store.add("ada", "hash", admin=False).id, keep_an_admin=False)
        assert (other.look(), store.is_closed()) == (StoreStatus(had_users=True), True)
        store.reopen()
        assert (other.look(), store.is_closed()) == (StoreStatus(), False)


def test_a_missing_driver_gives_the_install_line(home, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.setenv("TOKENRIG_DATABASE_URL", f"postgres:///db?host={tmp_path}")
    with pytest.raises(InvalidInput, match=r'pip install "\.\[postgres\]"'):
        Database(home)


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        (PASSWORD, "hunter2", "password authentication failed"),
        (f":{PASSWORD}@/postgres?", "@/postgres?password=hunter2&", "authentication failed"),
        (PASSWORD, "x@hunter2", "%40"),
        ("/postgres?", "/other?", "does not exist"),
        ("port=5432", "port=1", "Check that PostgreSQL is running"),
        ("port=5432", "port=x", "is not a URL"),
        ("port=5432", "colour=red", "colour"),
    ],
)
def test_a_failure_has_its_cause_and_no_password(postgres, home, monkeypatch, right, wrong, said):
    monkeypatch.setenv("TOKENRIG_DATABASE_URL", postgres.url("postgres").replace(right, wrong))
    with pytest.raises(TokenrigError, match=said) as failure:
        Database(home)
    assert "hunter2" not in failure.value.message
    assert failure.value.__suppress_context__ or failure.value.__context__ is None


def test_a_database_that_is_not_utf8_is_refused(postgres, home, monkeypatch):
    url = postgres.new_database("ENCODING LATIN1 TEMPLATE template0")
    monkeypatch.setenv("TOKENRIG_DATABASE_URL", url)
    with pytest.raises(InvalidInput, match="--encoding UTF8"):
        Database(home)


def test_another_programs_database_is_left_as_it_is(postgres, postgres_url, home):
    postgres.rows(postgres_url, "CREATE TABLE users (theirs int)")
    with pytest.raises(TokenrigError, match="a database for tokenrig alone"):
        Database(home)
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    assert postgres.rows(postgres_url, tables) == [("users",)]


def test_a_lock_is_not_waited_for_forever(postgres_url, home, monkeypatch):
    monkeypatch.setattr("tokenrig.store.database._PATIENCE_S", 0.05)
    with contextlib.closing(Database(home)) as database, psycopg.connect(postgres_url) as other:
        other.execute("LOCK TABLE runs")
        with pytest.raises(StoreBusy, match="Close the program") as failure:
            RunStore(database).create("r", "{}")
    assert not isinstance(failure.value, StoreUnavailable)
