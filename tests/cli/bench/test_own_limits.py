"""A run whose own processes freeze, or run short of files, memory or disk."""

import json
import os
import resource
import signal
import threading

import psutil
import pytest

from tests.support.bench import finished, started, stored
from tests.support.disks import needs_mounts, with_mounts
from tests.support.scripted_server import HANG, answer, delta, stream
from tests.support.server import wait_until
from tokenrig.loadtest.recording.disk_guard import floor_for
from tokenrig.loadtest.runner.worker_pool import LocalWorkerPool, Lost, WorkerPool
from tokenrig.loadtest.sender import messages

MIB, GIB = 2**20, 2**30


def five_then_hangs(request):
    return answer() if request.number < 5 else stream(delta("a"), HANG)


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(WorkerPool, "patience_s", 2.5)


def senders():
    return [p for p in psutil.Process().children() if "sender.process" in " ".join(p.cmdline())]


def test_a_frozen_sender_interrupts_the_run_which_keeps_its_requests(bench, serve, impatient):
    server = serve(five_then_hangs)

    def freeze():
        wait_until(lambda: server.hanging and len(stored()[1]) == 5)
        senders()[0].suspend()

    threading.Thread(target=freeze).start()
    ran = bench(server.url, "--duration 1h")
    assert (ran.code, ran.result["status"], ran.level["requests"]["ok"]) == (1, "interrupted", 5)
    assert "sender process was frozen" in ran.result["error"]
    assert senders() == []


def test_an_order_too_long_for_a_frozen_senders_socket_does_not_hang_the_run(impatient):
    worker_pool = LocalWorkerPool(1)
    try:
        senders()[0].suspend()
        worker_pool.tell(0, messages.Ask(bytes(8 * MIB)))
        ((_, lost),) = worker_pool.listen(60)
    finally:
        worker_pool.close()
    assert isinstance(lost, Lost)
    assert worker_pool.alive == []


def test_time_spent_suspended_with_its_senders_is_not_held_against_them(monkeypatch):
    worker_pool = LocalWorkerPool(1)
    try:
        senders()[0].suspend()
        # An hour passes between any two looks at the clock, as it may after Ctrl-Z.
        hours = iter(range(0, 10**6, 3600))
        clock = type("Clock", (), {"monotonic": lambda: next(hours)})
        monkeypatch.setattr("tokenrig.loadtest.runner.worker_pool.time", clock)
        assert [worker_pool.listen(0.1) for _ in range(10)] == [[]] * 10
    finally:
        worker_pool.close()


def test_a_suspended_run_goes_on_when_resumed_and_is_woken_to_be_stopped(serve, tmp_path, tokenrig):
    server = serve(lambda _: [0.01, *answer()])
    with started(server.url, "--duration 1h", tmp_path, process_group=0) as process:
        tester = psutil.Process(process.pid)
        wait_until(lambda: server.requests)
        os.killpg(process.pid, signal.SIGSTOP)
        wait_until(lambda: all(map(is_stopped, (tester, *tester.children()))))
        before = len(server.requests)
        os.killpg(process.pid, signal.SIGCONT)
        wait_until(lambda: len(server.requests) > before + 5)
        os.killpg(process.pid, signal.SIGSTOP)
        wait_until(lambda: all(map(is_stopped, (tester, *tester.children()))))
        assert "Its status is stopped" in tokenrig("runs", "stop", "last").out
        ran = finished(process)
    assert (ran.code, ran.level["requests"]["failed"]) == (130, 0)
    assert ran.level["requests"]["ok"] >= before + 5


def test_a_lack_of_files_is_the_testers_failure_also_with_a_host_name(serve, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 80))

    server = serve(lambda _: [HANG])
    url, options = server.url.replace("127.0.0.1", "localhost"), "--rate 1000 --requests 100"
    with started(url, f"{options} --timeout 2s", tmp_path, preexec_fn=limit_files) as process:
        ran = finished(process)
    sent = len(server.requests)
    assert ran.level["errors"] == {"timeout": sent, "client_resources": 100 - sent}
    assert ran.level["client"]["limited"]
    assert "limit of 80 open files" in ran.warnings


def test_requests_that_the_tester_could_not_send_neither_miss_an_slo_nor_meet_it(serve, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (60, 60))

    server = serve(lambda _: [1, *answer()])
    options = "--rate 1000 --requests 50 --slo errors<1%"
    with started(server.url, options, tmp_path, preexec_fn=limit_files) as process:
        ran = finished(process)
    assert list(ran.level["errors"]) == ["client_resources"]
    assert (ran.code, ran.result["slo_met"], ran.level["slos"][0]["value"]) == (1, None, 0)


@pytest.mark.parametrize(
    ("free", "total", "floor"),
    [(500 * GIB, 900 * GIB, GIB), (GIB, 900 * GIB, GIB // 2), (MIB, GIB, 64 * MIB)],
)
def test_the_space_that_a_run_leaves_free(free, total, floor):
    assert floor_for(free, total) == floor


@needs_mounts
def test_a_run_ends_before_it_fills_the_disk_and_is_stored_whole(serve, tmp_path):
    script = """
    mount -t tmpfs -o size=24m tmpfs "$TOKENRIG_HOME"
    "$@" bench "$URL" --duration 2m --json ran.json
    df --output=avail -B1 "$TOKENRIG_HOME" | tail -1 > free; ls "$TOKENRIG_HOME/spool" > spools
    "$@" runs export last -o rows.jsonl
    """
    server = serve(lambda _: [0.01, *stream(delta("x" * 20_000, "stop"))])
    with_mounts(script, tmp_path, URL=server.url)
    ran = json.loads((tmp_path / "ran.json").read_text())
    assert (ran["status"], (tmp_path / "spools").read_text()) == ("interrupted", "")
    assert "ended before it filled the disk" in ran["error"]
    assert int((tmp_path / "free").read_text()) > 6 * MIB
    rows = (tmp_path / "rows.jsonl").read_text().splitlines()
    assert len(rows) == sum(ran["levels"][0]["requests"].values()) >= len(server.requests) > 50
