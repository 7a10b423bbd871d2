import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tokenrig.core.errors import TokenrigError
from tokenrig.store.database import Database
from tokenrig.store.store_probe import StoreProbe, StoreStatus
from tokenrig.store.users import UserStore


def test_a_missing_or_old_database_has_no_users_and_is_left_alone(home):
    assert StoreProbe(home).look() == StoreStatus()
    assert list(home.iterdir()) == []
    with closing(sqlite3.connect(home / "tokenrig.db")) as old:
        old.execute("CREATE TABLE runs (id)")
    assert StoreProbe(home).look() == StoreStatus()


def test_a_damaged_database_is_not_taken_for_an_empty_one(home):
    (home / "tokenrig.db").write_text("not a database" * 100)
    with pytest.raises(TokenrigError, match="TOKENRIG_HOME"):
        StoreProbe(home).look()


@pytest.mark.parametrize("name", ["a b#.db", "a.db?timeout=5", "a%20b.db"])
def test_it_reads_the_database_that_the_store_writes(home, monkeypatch, name):
    monkeypatch.setenv("TOKENRIG_DATABASE_URL", f"sqlite:///{home}/{name}")
    with closing(Database(home)) as database, closing(StoreProbe(home)) as store_probe:
        assert not store_probe.look().has_users
        store = UserStore(database, home)
        ada = store.add("ada", "hash", admin=False)
        assert store_probe.look().has_users
        store.remove(ada.id, keep_an_admin=False)
        # A sign-in sweeps away the rows that have expired.
        store.begin_session("digest", 0, None, None)
        assert (store_probe.look(), store.is_closed()) == (StoreStatus(had_users=True), True)
        store.reopen()
        assert (store_probe.look(), store.is_closed()) == (StoreStatus(), False)


def test_the_server_imports_nothing_heavy_for_it():
    code = "import sys, tokenrig.server.app; print({'sqlalchemy', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
