import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import threading

import psutil
import pytest

from tests.support.bench import finished, started, stored
from tests.support.scripted_server import DONE, HANG, answer, delta, refuse, stream
from tests.support.server import TOKENRIG, environment, wait_until
from tokenrig.loadtest.recording.spool import read_spool
from tokenrig.loadtest.run_folder import RunFolder


def test_ctrl_c_cancels_what_is_in_flight_and_keeps_what_was_measured(serve, tmp_path):
    server = serve(lambda r: answer() if r.number < 3 else stream(delta("a"), HANG))
    with started(
        server.url, "--concurrency 2,4 --duration 1h", tmp_path, process_group=0
    ) as process:
        wait_until(lambda: server.hanging == 2)
        # A terminal sends it to the senders as well.
        os.killpg(process.pid, signal.SIGINT)
        ran = finished(process)
    assert (ran.code, ran.result["status"]) == (130, "stopped")
    assert ran.level["requests"] == {"ok": 3, "failed": 0, "cancelled": 2}
    assert "Traceback" not in ran.err
    assert stored()[0].to_dict() == ran.result
    assert sorted(record.outcome for record in ran.records) == ["cancelled"] * 2 + ["ok"] * 3


def spooled(home):
    return sum(len(list(read_spool(folder, {}))) for folder in home.glob("spool/*"))


def some_then_hangs(count):
    return lambda request: answer() if request.number < count else stream(delta("a"), HANG)


def test_every_request_is_kept_with_its_body_and_chunks(bench, serve, tokenrig, home):
    server = serve()
    ran = bench(server.url, "--concurrency 1,2 --warmup 1 --requests 3")
    bodies = [json.loads(record.transcript.request_body) for record in ran.records]
    assert sorted(map(str, bodies)) == sorted(str(request.body) for request in server.requests)
    assert [(r.level, r.warmup) for r in ran.records[::4]] == [(0, True), (1, True)]
    assert {tuple(record.chunks.texts) for record in ran.records} == {("a", " b", " c")}
    assert tokenrig("runs", "show", "last", "--json", "-").out == ran.out
    assert list((home / "spool").iterdir()) == []


def test_a_run_is_stopped_from_another_shell(serve, tmp_path, tokenrig):
    server = serve(some_then_hangs(3))
    with started(server.url, "--concurrency 2,4 --duration 1h", tmp_path) as process:
        wait_until(lambda: server.hanging == 2)
        assert tokenrig("runs", "list", "--json", "-").result[0]["status"] == "running"
        assert "Its status is stopped" in tokenrig("runs", "stop", "last").out
        ran = finished(process)
    assert (ran.code, ran.result["status"]) == (130, "stopped")
    assert ran.level["requests"] == {"ok": 3, "failed": 0, "cancelled": 2}


def test_a_killed_run_reads_as_interrupted_with_every_request_that_ended(serve, tmp_path, home):
    server = serve(some_then_hangs(50))
    with started(server.url, "--concurrency 1,3 --requests 30 --processes 2", tmp_path) as process:
        wait_until(lambda: server.hanging >= 1)
        senders = psutil.Process(process.pid).children()
        # One sender may have finished its share, or be yet to begin it.
        wait_until(lambda: len(stored()[1]) == 50)
        process.kill()
        finished(process)
    assert len(senders) == 2
    result, records = stored()
    assert (result.status, len(records)) == ("interrupted", 50)
    assert [level.requests.ok for level in result.levels] == [30, 20]
    assert stored()[0] == result
    assert list((home / "spool").iterdir()) == []


def test_requests_that_had_not_reached_the_database_survive_a_kill(serve, tmp_path, home):
    locked = threading.Event()

    def once_it_is_locked(request):
        locked.wait(60)
        return some_then_hangs(20)(request)

    server = serve(once_it_is_locked)
    with started(server.url, "--duration 1h", tmp_path) as process:
        wait_until(lambda: server.requests)
        other = sqlite3.connect(home / "tokenrig.db")
        other.execute("BEGIN IMMEDIATE")
        locked.set()
        wait_until(lambda: spooled(home) == 20)
        process.kill()
        finished(process)
    assert other.execute("SELECT count(*) FROM requests").fetchone() == (0,)
    other.close()
    result, records = stored()
    assert (result.status, result.levels[0].requests.ok, len(records)) == ("interrupted", 20, 20)


def test_a_sender_that_dies_interrupts_the_run(serve, tmp_path, home):
    server = serve(some_then_hangs(5))
    with started(server.url, "--duration 1h", tmp_path) as process:
        wait_until(lambda: spooled(home) == 5)
        psutil.Process(process.pid).children()[0].kill()
        ran = finished(process)
    assert (ran.code, ran.result["status"], ran.level["requests"]["ok"]) == (1, "interrupted", 5)
    assert "sender process was ended by signal 9" in ran.err


@pytest.mark.parametrize("size", [2**18, 2**21])
def test_files_that_cannot_grow_interrupt_the_run_and_lose_nothing(serve, tmp_path, size):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    server = serve(lambda _: stream(delta("x" * 5000, "stop"), DONE))
    with started(server.url, "--duration 2m", tmp_path, preexec_fn=limit_files) as process:
        ran = finished(process)
    assert (ran.code, ran.result["status"]) == (1, "interrupted")
    assert "TOKENRIG_HOME" in ran.result["error"]
    result, records = stored()
    assert result.levels[0].requests.ok == ran.level["requests"]["ok"] >= len(server.requests) - 1
    assert (result.status, len(records)) == ("interrupted", result.levels[0].requests.total)


def test_two_runs_at_once_keep_their_own_requests(serve, tmp_path):
    both = threading.Barrier(2, timeout=60)

    def in_step(request):
        both.wait()
        return answer()

    url = serve(in_step).url
    with (
        started(url, "--requests 150 --prompt first", tmp_path) as first,
        started(url, "--requests 150 --prompt second", tmp_path) as second,
    ):
        runs = {b"first": finished(first), b"second": finished(second)}
    for prompt, ran in runs.items():
        assert (ran.code, len(ran.records)) == (0, 150)
        assert all(prompt in record.transcript.request_body for record in ran.records)


def test_no_key_is_in_the_spool_or_the_store(serve, tmp_path, home, monkeypatch):
    def repeating(request):
        told = f"{request.path} {request.headers.values()} {request.body}"
        replies = [stream(delta(told), DONE), refuse(500, told, x_seen=told), stream(HANG)]
        return replies[request.number]

    monkeypatch.setenv("MINE", "secret-1")
    server = serve(repeating)
    options = '--api-key-env MINE --header X-A:secret-2 --extra {"api_key":"secret-3"}'
    with started(f"{server.url}/v1?key=secret-4", options, tmp_path) as process:
        wait_until(lambda: spooled(home) == 2)
        process.kill()
        finished(process)
    files = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"Bearer ********" in files
    assert b"secret-" not in files
    assert "secret-" not in repr(stored())
    assert "Bearer ********" in stored()[1][1].transcript.error_body


def test_a_key_in_a_datasets_row_is_sent_and_not_stored(bench, serve, tmp_path):
    body = {"messages": [{"role": "user", "content": "a"}], "sources": [{"key": "secret-1"}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps({"body": body}))
    server = serve()
    ran = bench(server.url, "--dataset rows.jsonl --requests 1")
    assert server.requests[0].body["sources"] == [{"key": "secret-1"}]
    assert b'"key":"********"' in ran.records[0].transcript.request_body


def test_a_locked_database_keeps_no_run_from_being_stopped_or_read(
    serve, tmp_path, home, monkeypatch
):
    monkeypatch.setattr("tokenrig.store.database._PATIENCE_S", 0.1)
    locked = threading.Event()
    server = serve(lambda request: locked.wait(60) and some_then_hangs(7)(request))
    with started(server.url, "--duration 1h", tmp_path) as process:
        wait_until(lambda: server.requests)
        other = sqlite3.connect(home / "tokenrig.db")
        other.execute("BEGIN IMMEDIATE")
        locked.set()
        wait_until(lambda: server.hanging)
        assert RunFolder.ask_to_stop(home, stored()[0].id)
        wait_until(lambda: spooled(home) == 8)
        process.kill()
        finished(process)
    result, records = stored()
    other.close()
    assert (result.levels[0].requests.total, len(records)) == (8, 8)
    assert "until it can be stored" in result.warnings[-1]
    assert stored()[1] == records


FULL_DISK = """
mount -t tmpfs -o size=6m tmpfs "$TOKENRIG_HOME" || exit 77
"$@" bench "$URL" --duration 2m --json ran.json
cat /dev/zero > "$TOKENRIG_HOME/filler"
"$@" runs show last --json shown.json && "$@" runs export last -o rows.jsonl
"""


def test_a_disk_that_fills_interrupts_the_run_which_is_read_while_it_is_still_full(serve, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    server = serve(lambda _: stream(delta("x" * 20_000, "stop"), DONE))
    command = ["unshare", "-rm", "sh", "-c", FULL_DISK, "sh", *TOKENRIG]
    ended = subprocess.run(command, cwd=tmp_path, env=environment(URL=server.url))
    if ended.returncode == 77:
        pytest.skip("may not mount a small disk")
    ran, shown = (json.loads((tmp_path / name).read_text()) for name in ("ran.json", "shown.json"))
    assert ran["status"] == shown["status"] == "interrupted"
    assert shown["levels"] == ran["levels"]
    rows = (tmp_path / "rows.jsonl").read_text().splitlines()
    assert len(rows) == sum(ran["levels"][0]["requests"].values()) > 50
