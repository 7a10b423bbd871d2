import itertools
from contextlib import ExitStack

from tests.support.queue import Queue, two_then_hang
from tests.support.saved_tests import add_target, add_test
from tests.support.scripted_server import ScriptedServer
from tests.support.server import Server, wait_until
from tests.support.users import add_user


def test_the_queue_outlives_its_console_and_its_server(home):
    with ExitStack() as stack:
        hook, quick = (stack.enter_context(ScriptedServer()) for _ in range(2))
        slow = [stack.enter_context(ScriptedServer(two_then_hang)) for _ in range(3)]
        with Server() as server:
            queue = Queue(server, home)
            body = {"name": "w", "kind": "json", "url": hook.url}
            webhooks = [queue.admin.api("POST", "/webhooks", body)["id"]]
            runs = [queue.hanging(slow[0])]
            runs.append(queue.start(queue.test(slow[1])))
            runs.append(queue.start(queue.test(slow[2], webhooks=webhooks)))
            last = queue.start(queue.test(quick))

            def wait_for(place):
                count = "SELECT count(*) FROM requests WHERE run_id = ?"
                wait_until(lambda: slow[place].hanging and queue.rows(count, runs[place]) == [(2,)])

            queue.process("console.process").kill()
            wait_for(1)
            server.process.kill()
        with Server():
            wait_for(2)
        assert queue.result(runs[2])["error"] == "The server was stopped before the run had ended."
        assert queue.result(last)["status"] == "queued"
        with Server():
            assert queue.ended(last)["status"] == "completed"
    results = list(map(queue.ended, runs))
    assert [(r["status"], r["levels"][0]["requests"]["ok"]) for r in results] == [
        ("interrupted", 2)
    ] * 3
    assert [r.body["run"]["status"] for r in hook.requests] == ["running", "interrupted"]


def test_two_consoles_share_the_limit_and_run_nothing_twice(home):
    with Server() as one, Server() as two, ScriptedServer() as endpoint:
        queues = [Queue(one, home), Queue(two, home)]
        test = queues[0].test(endpoint, requests=1)
        runs = [queue.start(test) for queue in queues * 2]
        results = list(map(queues[0].ended, runs))
    assert [result["status"] for result in results] == ["completed"] * 4
    assert len(endpoint.requests) == 4
    assert all(a["ended_at"] <= b["started_at"] for a, b in itertools.pairwise(results))


def test_runs_of_a_disabled_or_removed_user_do_not_start(home):
    with Server() as server, ScriptedServer(two_then_hang) as slow, ScriptedServer() as endpoint:
        queue = Queue(server, home)
        queue.admin = add_user(queue.admin, "root", admin=True)
        running = queue.hanging(slow)
        target = add_target(queue.admin, endpoint.url, "m")
        users = [add_user(queue.admin, name) for name in ("ann", "bob", "eve")]
        runs = [queue.start(add_test(user, target, requests=1), user) for user in users]
        for call in (("POST", "/stop"), ("POST", "/again"), ("DELETE", "")):
            assert users[2].ask(call[0], f"/api/runs/{runs[0]}{call[1]}").status == 404
        queue.admin.api("PUT", f"/users/{users[0].id}", {"disabled": True})
        queue.admin.api("DELETE", f"/users/{users[1].id}")
        queue.admin.api("POST", f"/runs/{running}/stop")
        results = list(map(queue.ended, runs))
    assert [result["status"] for result in results] == ["failed", "failed", "completed"]
    assert "disabled or removed" in results[0]["error"]
    assert len(endpoint.requests) == 1
