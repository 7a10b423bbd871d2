"""Two servers, each with a home of its own, on one PostgreSQL."""

import threading

import pytest

from tests.support.console import Visitor
from tests.support.postgres import PASSWORD
from tests.support.saved_tests import add_target, add_test, add_upload
from tests.support.scripted_server import DONE, ScriptedServer, answer, delta, refuse, stream
from tests.support.server import Server, wait_until

CONFIG = "[console]\nparallel_runs = 2\n"


@pytest.fixture(scope="module")
def consoles(postgres, tmp_path_factory):
    # A run's process must get the password too, when the URL lacks it.
    url = postgres.new_database().replace(f":{PASSWORD}", "")
    shared = {"config": CONFIG, "TOKENRIG_DATABASE_URL": url, "PGPASSWORD": PASSWORD}
    first, second = (
        Server(**shared, TOKENRIG_HOME=str(tmp_path_factory.mktemp("home"))) for _ in range(2)
    )
    with first, second:
        yield Visitor(first), Visitor(second)
        for log in (first.log, second.log):
            assert "Traceback" not in log
            assert PASSWORD not in log


def test_each_run_is_sent_once_and_outlasts_a_crash_of_the_database(postgres, consoles):
    go_on = threading.Event()
    with ScriptedServer(lambda _: go_on.wait(60) and answer()) as endpoint:
        test = add_test(consoles[0], add_target(consoles[1], endpoint.url), requests=4)
        run_ids = [consoles[n % 2].api("POST", f"/tests/{test}/runs")["id"] for n in range(3)]
        wait_until(lambda: len(endpoint.requests) == 2)
        with postgres.away():
            go_on.set()
            wait_until(lambda: len(endpoint.requests) == 8)
            for console in consoles:
                refusal = console.ask("GET", "/api/runs")
                assert (refusal.status, refusal.error["code"]) == (503, "database_unavailable")
                assert console.ask("GET", "/health").status == 200
        for console in consoles:
            wait_until(lambda back=console: back.ask("GET", "/api/runs").status == 200)
            for run_id in run_ids:
                assert console.ended(run_id)["status"] == "completed"
                listed = console.api("GET", f"/runs/{run_id}/requests")["requests"]
                assert [request["number"] for request in listed] == [0, 1, 2, 3]
        assert len(endpoint.requests) == 12


def test_nul_and_broken_unicode_are_stored_and_every_page_shows(consoles):
    broken = b'data: {"choices":[{"delta":{"content":"\\ud800\xff"}}]}\n\n'
    replies = [stream(delta("a\0"), broken, delta("z", "stop"), DONE), refuse(500, "no\0\ud800")]
    admin = consoles[0]
    with ScriptedServer(lambda request: replies[request.number]) as endpoint:
        target = add_target(admin, endpoint.url)
        rows = add_upload(admin, "rows.jsonl", b'{"prompt": "p\\u0000q"}\n')
        body = {"name": "nul\0name", "target": target, "dataset": rows, "options": {"requests": 2}}
        test = admin.api("POST", "/tests", body)["id"]
        run = admin.ended(admin.api("POST", f"/tests/{test}/runs")["id"])
    one = f"/runs/{run['id']}"
    assert run["name"] == "nul\0name"
    assert "p\\u0000q" in admin.api("GET", f"{one}/request")["request"]["request_body"]
    chunks = admin.api("GET", f"{one}/request")["chunks"]
    assert [chunk["text"] for chunk in chunks] == ["a\0", "?\ufffd", "z"]
    assert admin.api("GET", f"{one}/request?number=1")["request"]["detail"] == "no??"
    assert [found["id"] for found in admin.api("GET", "/runs?search=NAME")["runs"]] == [run["id"]]
    pages = ("/runs", one, f"{one}/requests?sort=ttft_ms", f"{one}/request", f"/tests/{test}")
    for page in (*pages, "/runs?page=99999999999", "/tests", "/targets", "/users", "/webhooks"):
        admin.page(f"/console{page}")


@pytest.mark.parametrize("kind", ["runs", "tests", "targets", "users", "uploads", "webhooks"])
def test_a_nul_in_a_url_is_no_fault_of_ours(consoles, kind):
    for path in (f"/api/{kind}/a%00", f"/console/{kind}/%00%ff", "/api/runs?search=%00"):
        assert consoles[0].ask("GET", path).status in (400, 404, 405)
