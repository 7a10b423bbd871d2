import os
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

from tests.support.queue import Queue, two_then_hang
from tests.support.saved_tests import add_target, add_test, add_upload
from tests.support.scripted_server import HANG, ScriptedServer, delta, stream
from tests.support.server import TOKENRIG, Server, environment, run_tokenrig, wait_until
from tokenrig.config.settings import ConsoleSettings
from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.queue.routes import MOST_QUEUED
from tokenrig.console.queue.visible_runs import VisibleRuns
from tokenrig.store.database import Database

ADMIN = Principal(id=None, name="admin", admin=True)


@pytest.fixture(scope="module")
def queue(tmp_path_factory):
    home = tmp_path_factory.mktemp("queue")
    secrets = {"OPENAI_API_KEY": "sk-of-the-server", "UNRELATED": "of-the-server"}
    with Server(TOKENRIG_HOME=str(home), no_proxy="127.0.0.1", **secrets) as server:
        yield Queue(server, home)
        assert "Traceback" not in server.log


@pytest.fixture
def visible_runs(queue):
    database = Database(queue.home)
    yield VisibleRuns(
        ConsoleContext(SimpleNamespace(settings=ConsoleSettings()), queue.home, database)
    )
    database.close()


def test_runs_go_oldest_first_one_at_a_time_as_their_test_was(queue, visible_runs):
    with ScriptedServer(two_then_hang) as slow, ScriptedServer() as endpoint:
        first = queue.hanging(slow)
        target = add_target(queue.admin, endpoint.url, "m", key="sk-at-first")
        test = add_test(queue.admin, target, prompt="as it was", requests=1)
        later = [queue.start(test), queue.start(test)]
        queue.admin.api("DELETE", f"/tests/{test}")
        changed = {"url": endpoint.url, "model": "m", "key": "sk-by-the-start"}
        queue.admin.api("PUT", f"/targets/{target}", changed)
        places = [visible_runs.place(visible_runs.visible(ADMIN, run_id)) for run_id in later]
        assert [place.number for place in places] == [1, 2]
        assert "another run" in places[0].reason
        assert not endpoint.requests
        queue.admin.api("POST", f"/runs/{first}/stop")
        a, b = map(queue.ended, later)
        again = queue.ended(queue.admin.api("POST", f"/runs/{a['id']}/again")["id"])
    assert [run["status"] for run in (a, b, again)] == ["completed"] * 3
    assert queue.result(first)["ended_at"] <= a["started_at"] < a["ended_at"] <= b["started_at"]
    sent = [
        (r.body["messages"][0]["content"], r.headers["authorization"]) for r in endpoint.requests
    ]
    assert sent == [("as it was", "Bearer sk-by-the-start")] * 3
    assert "sk-" not in str(queue.rows("SELECT * FROM jobs JOIN runs ON id = run_id"))


def test_a_stop_cancels_what_is_in_flight_and_stays(queue, visible_runs):
    left = threading.Event()

    def script(request):
        try:
            yield from two_then_hang(request)
        finally:
            if request.number == 2:
                left.set()

    with ScriptedServer(script) as endpoint:
        run_id = queue.hanging(endpoint, requests=50)

        def progress():
            progress_file = visible_runs.progress(visible_runs.visible(ADMIN, run_id).result)
            return (
                progress_file.stage,
                progress_file.requests,
                progress_file.ok,
                progress_file.in_flight,
            )

        wait_until(lambda: progress() == ("measuring", 50, 2, 1))
        runner = queue.process("queue.runner")
        assert runner.nice() == os.nice(0)
        assert not [value for value in runner.environ().values() if "of-the-server" in value]
        queue.admin.api("POST", f"/runs/{run_id}/stop")
        assert left.wait(60)
        result = queue.ended(run_id)
    assert result["status"] == "stopped"
    assert result["levels"][0]["requests"] == {"ok": 2, "failed": 0, "cancelled": 1}
    assert queue.admin.api("POST", f"/runs/{run_id}/stop") == result
    assert len(endpoint.requests) == 3


@pytest.mark.parametrize(("end", "status"), [("stop", "stopped"), ("kill", "interrupted")])
def test_a_run_ends_while_it_is_stuck_preparing(queue, end, status):
    with ScriptedServer() as endpoint:
        run_id = queue.start(queue.test(endpoint))
        runner = queue.process("queue.runner")
        runner.suspend()
        if end == "stop":
            queue.admin.api("POST", f"/runs/{run_id}/stop")
        else:
            runner.kill()
        result = queue.ended(run_id)
    assert (result["status"], result["levels"], endpoint.requests) == (status, [], [])
    assert not runner.is_running()


def test_a_killed_run_keeps_its_requests_and_the_next_starts(queue):
    with ScriptedServer(two_then_hang) as slow, ScriptedServer() as endpoint:
        killed = queue.hanging(slow)
        rows = add_upload(queue.admin, "rows.jsonl", b'{"prompt": "from a file"}\n')
        body = {"name": "t", "target": add_target(queue.admin, endpoint.url, "m"), "dataset": rows}
        following = queue.start(queue.admin.api("POST", "/tests", body)["id"])
        queue.process("queue.runner").kill()
        result = queue.ended(killed)
        assert queue.ended(following)["settings"]["dataset"] == "rows.jsonl"
    assert (result["status"], result["levels"][0]["requests"]["ok"]) == ("interrupted", 2)
    assert "signal 9" in result["error"]
    assert endpoint.requests[0].body["messages"][0]["content"] == "from a file"


def test_queued_runs_are_bounded_and_can_be_stopped_deleted_or_refused(queue, tmp_path):
    def runs(*arguments):
        ran = run_tokenrig("runs", *arguments, TOKENRIG_HOME=str(queue.home))
        assert ran.returncode == 0, ran.stderr
        return ran.stdout + ran.stderr

    with ScriptedServer(two_then_hang) as slow, ScriptedServer() as endpoint:
        running = queue.hanging(slow)
        target = add_target(queue.admin, endpoint.url, "m")
        test = add_test(queue.admin, target)
        orphan, shown, removed, *rest = (queue.start(test) for _ in range(MOST_QUEUED))
        refused = queue.admin.ask("POST", f"/api/tests/{test}/runs")
        assert (refused.status, refused.error["code"]) == (409, "queue_full")
        assert "queue" in runs("show", shown)
        assert "measured yet" in runs("report", shown, "-o", "-")
        assert "still queued" in runs("export", shown)
        assert "Nothing could be compared" in runs("compare", running, shown)
        assert "stopped" in runs("stop", shown)
        runs("rm", removed)
        for run_id in rest:
            assert queue.admin.api("POST", f"/runs/{run_id}/stop")["status"] == "stopped"
        queue.admin.api("DELETE", f"/targets/{target}")
        queue.admin.api("DELETE", f"/runs/{running}")
        result = queue.ended(orphan)
    assert (result["status"], endpoint.requests) == ("failed", [])
    assert "no such target" in result["error"]
    assert not queue.rows("SELECT id FROM runs WHERE id IN (?, ?)", running, removed)
    assert queue.admin.ask("DELETE", f"/api/runs/{running}").status == 404
    wait_until(lambda: not list((queue.home / "spool").iterdir()))


# The console weighs a run's memory between two reads. Here the run sends its refusal and exits
# while it is being weighed.
_EXIT_BETWEEN_READS = """
import sys, time
from pathlib import Path

folder = Path(__file__).parent

def wait_for(condition):
    while not condition():
        time.sleep(0.01)

if "tokenrig.console.process:run" in sys.orig_argv:
    import psutil
    from tokenrig.console.queue.run_process import MemoryLimit

    def excess(self, pid):
        if (folder / f"held-{pid}").exists():
            (folder / "weighing").touch()
            wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)

    MemoryLimit.excess = excess
elif "tokenrig.console.queue.runner:run" in sys.orig_argv and (folder / "armed").exists():
    import os

    (folder / f"held-{os.getpid()}").touch()
    wait_for((folder / "weighing").exists)
"""


def test_a_refusal_is_read_even_if_the_runs_process_has_exited_by_then(home, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_EXIT_BETWEEN_READS)
    with (
        Server(PYTHONPATH=str(tmp_path)) as server,
        ScriptedServer(two_then_hang) as slow,
    ):
        queue = Queue(server, home)
        running = queue.hanging(slow)
        target = add_target(queue.admin, slow.url, "m")
        orphan = queue.start(add_test(queue.admin, target))
        queue.admin.api("DELETE", f"/targets/{target}")
        (tmp_path / "armed").touch()
        queue.admin.api("POST", f"/runs/{running}/stop")
        result = queue.ended(orphan)
    assert result["status"] == "failed"
    assert "no such target" in result["error"]


def test_the_queue_goes_on_after_the_database_has_failed(queue):
    with ScriptedServer() as endpoint:
        test = queue.test(endpoint)
        queue.rows("ALTER TABLE jobs RENAME TO misplaced")
        try:
            wait_until(lambda: "The console could not start a run." in queue.server.log)
        finally:
            queue.rows("ALTER TABLE misplaced RENAME TO jobs")
        assert queue.ended(queue.start(test))["status"] == "completed"


def test_the_queue_waits_for_a_run_from_the_command_line(queue, visible_runs):
    with ScriptedServer(lambda _: stream(delta("a"), HANG)) as slow, ScriptedServer() as endpoint:
        command = [*TOKENRIG, "bench", slow.url, "--model", "m"]
        variables = environment(TOKENRIG_HOME=str(queue.home))
        with subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL) as bench:
            try:
                wait_until(lambda: slow.hanging)
                ((theirs, job),), _ = visible_runs.listing(ADMIN, status="running")
                wait_until(lambda: visible_runs.progress(theirs).in_flight == 1)
                ours = queue.start(queue.test(endpoint))
                assert (
                    "command line" in visible_runs.place(visible_runs.visible(ADMIN, ours)).reason
                )
                assert queue.admin.ask("POST", f"/api/runs/{theirs.id}/again").status == 409
                deleted_at = time.monotonic()
                queue.admin.api("DELETE", f"/runs/{theirs.id}")
                assert (job, bench.wait(60)) == (None, 130)
            finally:
                bench.kill()
        assert queue.ended(ours)["status"] == "completed"
    assert endpoint.requests[0].time > deleted_at
