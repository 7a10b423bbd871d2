"""A team's database, as the server and the console of commit 4d4445e wrote it.

The .sql file is a dump of that database. The .json file holds its made-up secrets, and what that
commit's API answered from it. The sessions in it expire in 2057. Neither file ever changes.

The console runs here without its dispatcher, so the queued run stays queued and nothing is sent.
"""

import contextlib
import json
import sqlite3

import msgspec
import pytest
from starlette.testclient import TestClient

from tests.store.test_released import RELEASED, within
from tokenrig.config.settings import ConsoleSettings
from tokenrig.console.app import route_table
from tokenrig.console.context import ConsoleContext
from tokenrig.console.router import Router
from tokenrig.console.saved_tests.document import Test as SavedTest
from tokenrig.console.saved_tests.launch import prepare_launch
from tokenrig.console.secret_store import SecretStore
from tokenrig.console.targets import target_store
from tokenrig.console.users.sessions import Sessions
from tokenrig.console.webhooks.webhook_store import WebhookStore
from tokenrig.core.limits import Limits
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.result import Result
from tokenrig.server.console_messages import Setup
from tokenrig.store.database import Database
from tokenrig.store.jobs import JobStore

RECORDED = json.loads((RELEASED / "0002-4d4445e.json").read_text("utf-8"))


@pytest.fixture
def context(home, monkeypatch):
    with contextlib.closing(sqlite3.connect(home / "tokenrig.db")) as connection:
        connection.executescript((RELEASED / "0002-4d4445e.sql").read_text("utf-8"))
    (home / "secret.key").write_text(RECORDED["secret_key"])
    # There is no server to list its models.
    monkeypatch.setattr(target_store, "served_targets", lambda setup: [])
    keys = {"admin_key": "unused", "inference_key": "unused"}
    setup = Setup(url="http://unused.invalid", **keys, settings=ConsoleSettings(), limits=Limits())
    with contextlib.closing(Database(home)) as database:
        yield ConsoleContext(setup, home, database)


@pytest.fixture
def client(context):
    app = Router(Sessions(context).identify, context.setup.limits).app(route_table(context))

    async def without_a_key(scope, receive, send):
        await app(scope | {"standing": "stranger", "judged_method": scope["method"]}, receive, send)

    return TestClient(without_a_key)


def get(client, user, path):
    return client.get(path, headers={"authorization": f"Bearer {RECORDED['tokens'][user]}"})


def test_the_api_gives_the_same_answers_to_the_same_sessions(client):
    for user, answers in RECORDED["answers"].items():
        for path, answer in answers.items():
            assert within(answer, get(client, user, path).json()) == answer, path


def test_passwords_still_work_and_a_disabled_user_stays_out(client):
    for name, status in {"ann": 200, "bob": 401}.items():
        credentials = {"name": name, "password": RECORDED["password"]}
        assert client.post("/api/login", json=credentials).status_code == status
    assert get(client, "bob", "/api/me").status_code == 401


def test_uploads_keep_their_bytes(client):
    for upload_id, content in RECORDED["uploads"].items():
        assert get(client, "ann", f"/api/uploads/{upload_id}/content").content.hex() == content


def test_the_secrets_of_targets_and_webhooks_can_be_decrypted(context):
    targets = target_store.TargetStore(context)
    (target,), (webhook,) = targets.all(), WebhookStore(context).all()
    opened = targets.open(target.id)
    assert {"key": opened.key, "headers": opened.headers, "url": opened.url} == RECORDED["target"]
    sealed = (webhook.value.sealed_url, webhook.value.sealed_secret)
    assert [SecretStore(context.home).open(text, "It") for text in sealed] == RECORDED["webhook"]


def test_the_queued_run_is_next_and_has_its_dataset_and_key(context, tmp_path):
    run, job = JobStore(context.database).next_queued()
    test = msgspec.json.decode(job.document, type=SavedTest)
    launch = prepare_launch(test, context, tmp_path)
    assert (run.id, job.owner_name) == (RECORDED["queued"], "ann")
    assert launch.environment[launch.options.api_key_env] == RECORDED["target"]["key"]
    dataset = tmp_path / launch.options.dataset
    assert dataset.read_bytes().hex() == RECORDED["uploads"][test.dataset]


def test_digests_of_an_earlier_kind_are_made_again(context, client):
    path = f"/api/runs/{RECORDED['completed']}"
    result, digests = Result.from_json(get(client, "ann", path).text), Digests(context.database)
    assert digests.missing(result) == [0]
    details = get(client, "ann", f"{path}/details").json()
    assert (details["pending"], digests.missing(result)) == ([], [])
    assert digests.samples(result, 0).outcomes.ok == result.levels[0].requests.ok == 2


def test_every_run_and_saved_test_has_its_page(client):
    answers = RECORDED["answers"]["root"]
    paths = [f"/console/runs/{run['id']}" for run in answers["/api/runs"]["runs"]]
    paths += [f"/console/tests/{test['id']}" for test in answers["/api/tests"]["data"]]
    assert [get(client, "root", path).status_code for path in paths] == [200] * 5
