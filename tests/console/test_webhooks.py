import asyncio
import base64
import hashlib
import hmac
import itertools
import socket
import threading

import pytest

from tests.support.browser import Tab, chromium
from tests.support.console import MARKUP
from tests.support.queue import Queue, two_then_hang
from tests.support.saved_tests import add_target, add_test
from tests.support.scripted_server import (
    CLOSE,
    HANG,
    STREAM_HEAD,
    ScriptedServer,
    framed,
    whole,
)
from tests.support.server import Server, wait_until
from tests.support.users import add_user, sign_tab_in
from tokenrig.console.webhooks import delivery
from tokenrig.console.webhooks.message import TEST_MESSAGE

TOKEN = "b6f1c2d4-token-of-the-hook"
PINGS = '<!channel> <at user_id="all">all</at> & [a](b)'


def accept(_):
    return whole(200, {"code": 0, "msg": "success"})


@pytest.fixture(scope="module")
def queue(tmp_path_factory):
    home, config = tmp_path_factory.mktemp("hooks"), '[console]\nurl = "https://rig.example/"'
    with Server(config=config, TOKENRIG_HOME=str(home), no_proxy="127.0.0.1") as server:
        queue = Queue(server, home)
        queue.admin = add_user(queue.admin, "root", admin=True)
        yield queue
        assert "Traceback" not in server.log
        assert TOKEN not in server.log


def add(queue, receiver, kind="json", **fields):
    body = {"name": kind, "kind": kind, "url": f"{receiver.url}/{kind}/{TOKEN}", **fields}
    return queue.admin.api("POST", "/webhooks", body)["id"]


def test_each_service_is_told_the_start_and_then_the_end(queue):
    with ScriptedServer(accept) as receiver, ScriptedServer() as endpoint:
        hooks = [add(queue, receiver, "feishu", secret="signing-secret")]
        hooks += [add(queue, receiver, kind) for kind in ("slack", "json")]
        test = queue.test(endpoint, name=PINGS, webhooks=hooks, slo=["ttft_p95<0.0001ms"])
        result = queue.ended(queue.start(test))
        wait_until(lambda: len(receiver.requests) == 6)
    feishu, slack, plain = (
        [r.body for r in receiver.requests if r.path == f"/{kind}/{TOKEN}"]
        for kind in ("feishu", "slack", "json")
    )
    link = f"https://rig.example/console/runs/{result['id']}"
    assert [(m["event"], m["run"]["status"], m["url"]) for m in plain] == [
        ("start", "running", link),
        ("end", "completed", link),
    ]
    assert plain[1]["run"]["levels"][0]["ttft_ms"] == result["levels"][0]["ttft_ms"]
    for said in (PINGS, "3 ok, 0 failed", " tokens/s", "SLOs missed: ttft_p95<", link):
        assert said in plain[1]["text"]
    assert slack[0]["text"].startswith("Load test started: &lt;!channel&gt; &lt;at user")
    text = feishu[1]["content"]["text"]
    assert (feishu[1]["msg_type"], text.count("<"), "](" in text) == ("text", 1, False)
    key = f"{feishu[1]['timestamp']}\nsigning-secret".encode()
    assert base64.b64decode(feishu[1]["sign"]) == hmac.new(key, b"", hashlib.sha256).digest()
    kept = str(queue.rows("SELECT * FROM webhooks")) + queue.admin.page("/console/webhooks")
    kept += str(queue.admin.api("GET", "/webhooks"))
    assert TOKEN not in kept
    assert "signing-secret" not in kept


def test_a_receiver_that_hangs_delays_no_run_and_its_failure_is_shown(queue):
    run_ended = threading.Event()

    def slow(_):
        run_ended.wait(60)
        return whole(404, b"no_service")

    user = add_user(queue.admin, "ann")
    with ScriptedServer(slow) as receiver, ScriptedServer() as endpoint:
        hook = add(queue, receiver, "slack", name="Team")
        test = add_test(user, add_target(queue.admin, endpoint.url, "m"), webhooks=[hook])
        run_id = queue.start(test, user)
        assert queue.ended(run_id)["status"] == "completed"
        run_ended.set()

        def missed():
            warnings = user.api("GET", f"/runs/{run_id}")["warnings"]
            return [w for w in warnings if w.startswith("The webhook 'Team' missed")]

        wait_until(lambda: len(missed()) == 2)
    assert missed()[1].endswith("the end. It answered 404: no_service")
    assert {seen["host"] for seen in user.api("GET", "/webhooks")["webhooks"]} == {None}
    assert user.ask("POST", f"/api/webhooks/{hook}/try").status == 403


def test_a_running_run_that_is_deleted_is_told_as_stopped(queue):
    with ScriptedServer(accept) as receiver, ScriptedServer(two_then_hang) as endpoint:
        hooks = [add(queue, receiver), add(queue, receiver)]
        run_id = queue.hanging(endpoint, webhooks=hooks)
        wait_until(lambda: len(receiver.requests) == 2)
        queue.admin.api("DELETE", f"/webhooks/{hooks[1]}")
        queue.admin.api("DELETE", f"/runs/{run_id}")
        wait_until(lambda: len(receiver.requests) == 3)
    assert receiver.requests[2].body["run"]["status"] == "stopped"


@pytest.mark.parametrize(
    ("kind", "steps", "said"),
    [
        ("feishu", whole(200, {"code": 19021, "msg": "sign match fail"}), "19021: sign match"),
        ("feishu", whole(200, b"<html>"), "as Feishu does"),
        ("feishu", whole(200, {"StatusCode": 0}), None),
        ("json", whole(307, b"", location="/elsewhere"), "Redirects are not followed"),
        ("json", whole(404, f"Cannot POST /{TOKEN}".encode()), "Cannot POST /****"),
        ("json", itertools.chain([STREAM_HEAD], itertools.repeat(framed(b"x" * 999))), None),
        ("json", [CLOSE], "no usable answer"),
        ("json", [HANG], "did not answer within"),
    ],
)
def test_a_delivery_says_why_it_failed(monkeypatch, kind, steps, said):
    if steps == [HANG]:
        monkeypatch.setattr(delivery, "PATIENCE_S", 0.2)
    with ScriptedServer(lambda _: steps) as receiver:
        error = asyncio.run(delivery.post(kind, f"{receiver.url}/{TOKEN}", None, TEST_MESSAGE))
    assert error is None if said is None else said in error
    assert len(receiver.requests) <= 1


def test_a_port_where_nothing_listens_is_said_without_the_url():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/{TOKEN}"
        error = asyncio.run(delivery.post("json", url, None, TEST_MESSAGE))
    assert error == "It could not be reached. Connection refused."


@pytest.mark.parametrize(
    "change",
    [{"url": "ftp://h/x"}, {"url": "http://[/"}, {"url": None}, {"name": " "}, {"secret": "s"}],
)
def test_a_bad_webhook_is_refused_on_its_field(queue, change):
    body = {"name": "n", "kind": "slack", "url": queue.server.url} | change
    refused = queue.admin.ask("POST", "/api/webhooks", body)
    assert (refused.status, [refused.error["param"]]) == (400, list(change))


def test_an_admin_adds_tries_changes_and_deletes_one_in_a_browser(queue):
    with chromium() as browser, ScriptedServer(lambda _: whole(500, MARKUP.encode())) as receiver:
        tab = Tab(browser, width=390)
        sign_tab_in(tab, queue.admin)
        page = tab.page
        page.goto(f"{queue.server.url}/console/webhooks")
        page.get_by_label("Name").fill(MARKUP)
        page.get_by_label("URL").fill(f"{receiver.url}/{TOKEN}")
        page.get_by_label("Signing secret").fill("signing-secret")
        page.get_by_role("button", name="Add webhook").click()
        card = page.locator(".webhook", has_text=MARKUP)
        card.get_by_role("link", name="Edit").click()
        page.get_by_label("Name").fill(f"{MARKUP} renamed")
        page.get_by_role("button", name="Save").click()
        card.get_by_role("button", name="Send a test").click()
        assert card.locator(".bad").inner_text() == f"It answered 500: {MARKUP}"
        assert page.evaluate("!window.pwned && document.documentElement.scrollWidth <= innerWidth")
        page.wait_for_load_state()
        card.get_by_role("button", name="Delete").click()
        page.locator("dialog").get_by_role("button", name="Delete").click()
        card.wait_for(state="detached")
    assert [(r.path, "sign" in r.body) for r in receiver.requests] == [(f"/{TOKEN}", True)]
    assert not tab.errors
