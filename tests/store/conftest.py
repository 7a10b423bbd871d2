import contextlib

import pytest

from tests.support.postgres import Postgres
from tokenrig.store.database import Database


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres, home, monkeypatch):
    """Of an empty database, which the test and its children use."""
    # A database for each test would be 300 files to copy and delete.
    url = postgres.url("postgres")
    postgres.rows(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    monkeypatch.setenv("TOKENRIG_DATABASE_URL", url)
    return url


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, home):
    """The same, once for each kind of database."""
    if request.param == "sqlite":
        return f"sqlite:///{home}/tokenrig.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def database(url, home):
    with contextlib.closing(Database(home)) as opened:
        yield opened
