"""Stores as each schema's tokenrig wrote them: a whole run, and a killed one with its spool.
From 0002 on, also one of each thing that the console keeps, with made-up secrets.

0001.db is a real SQLite file, made from 0001.sql with the settings that its release gave one.

These files never change. A later version may add names to what it reads from them, and no more.
"""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import argon2
import msgspec
import pytest

from tests.support.server import run_tokenrig
from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.saved_tests.document import Test as SavedTest
from tokenrig.console.saved_tests.launch import prepare_launch
from tokenrig.console.saved_tests.test_store import SavedTestStore
from tokenrig.console.secret_store import SecretStore
from tokenrig.console.webhooks.webhook_store import WebhookStore
from tokenrig.loadtest.history import History
from tokenrig.store import tables
from tokenrig.store.database import Database
from tokenrig.store.jobs import JobStore
from tokenrig.store.tables import REVISION

RELEASED = Path(__file__).with_name("released")
REVISIONS = sorted({REVISION, *(path.stem for path in RELEASED.glob("????.*"))})


def restore(home, revision):
    kept = json.loads((RELEASED / f"{revision}.json").read_text("utf-8"))
    file = RELEASED / f"{revision}.db"
    if file.exists():
        shutil.copyfile(file, home / "tokenrig.db")
    with contextlib.closing(sqlite3.connect(home / "tokenrig.db")) as database:
        if not file.exists():
            database.executescript(file.with_suffix(".sql").read_text("utf-8"))
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [(revision,)]
        (whole,) = database.execute("SELECT document FROM runs WHERE status = 'completed'")
    for name, data in kept["spools"].items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_bytes(bytes.fromhex(data))
    return kept, whole


def within(old, new):
    """`new` without the names that `old` lacks."""
    if isinstance(old, dict):
        return {name: within(old[name], new[name]) for name in old}
    if isinstance(old, list):
        return [within(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.mark.parametrize("revision", REVISIONS)
def test_an_earlier_store_opens_whole(home, revision):
    kept, whole = restore(home, revision)
    with History() as history:
        killed, completed = (run for run in history.results() if run.status != "queued")
    assert (killed.status, killed.levels[0].requests.ok) == ("interrupted", 1)
    assert within(json.loads(whole[0]), completed.to_dict()) == json.loads(whole[0])
    for run_id, exports in kept["exports"].items():
        for kind, options in (("requests", []), ("chunks", ["--chunks"])):
            ran = run_tokenrig("runs", "export", run_id, "--format", "jsonl", *options)
            rows = list(map(json.loads, ran.stdout.splitlines()))
            assert within(exports[kind], rows) == exports[kind]


@pytest.mark.parametrize("revision", REVISIONS[1:])
def test_what_an_earlier_console_kept_opens_whole(home, tmp_path, revision):
    kept = restore(home, revision)[0]["console"]
    (home / "secret.key").write_text(kept["vault"])
    with contextlib.closing(Database(home)) as database:
        context = ConsoleContext(SimpleNamespace(ray_address=None), home, database)
        with database.transaction() as connection:
            user = connection.execute(tables.users.select()).one()
        _, job = JobStore(database).next_queued()
        queued = msgspec.json.decode(job.document, type=SavedTest)
        saved = SavedTestStore(context).visible(
            Principal(id=user.id, name=user.name, admin=False), job.test_id
        )
        launch = prepare_launch(queued, context, tmp_path)
        webhook = WebhookStore(context).get(*queued.webhooks).value
    assert argon2.PasswordHasher().verify(user.password_hash, kept["password"])
    assert (job.owner_name, saved.value) == (user.name, queued)
    assert within(kept["test"], msgspec.to_builtins(queued)) == kept["test"]
    assert launch.environment[launch.options.api_key_env] == kept["key"]
    assert (tmp_path / launch.options.dataset).read_text() == kept["upload"]
    sealed = (webhook.sealed_url, webhook.sealed_secret)
    assert [SecretStore(home).open(text, "It") for text in sealed] == kept["webhook"]
