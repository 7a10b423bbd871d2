"""What needs no Ray of `--ray`. Local senders stand in for a cluster's, to die on cue."""

import sys

import pytest

from tests.support.scripted_server import answer
from tokenrig.loadtest.runner.worker_pool import LocalWorkerPool
from tokenrig.loadtest.sender.messages import Prepare


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "127.0.0.1", "h:70000"])
def test_what_is_not_a_heads_address_is_refused(bench, serve, address):
    ran = bench(serve().url, f"--ray {address}")
    assert (ran.code, "HOST:PORT" in ran.err) == (2, True)


def test_without_ray_the_install_line_is_given(bench, serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    ran = bench(serve().url, "--ray 127.0.0.1:1")
    assert (ran.code, 'pip install ".[ray]"' in ran.err) == (2, True)


@pytest.fixture
def crews(monkeypatch):
    made, set_up = [], LocalWorkerPool.set_up
    monkeypatch.setattr(LocalWorkerPool, "is_redundant", True)
    monkeypatch.setattr(
        LocalWorkerPool, "set_up", lambda *given: (made.append(given[0]), set_up(*given))
    )
    return made


def kill(worker_pool, sender):
    worker_pool._processes[sender].kill()


@pytest.mark.usefixtures("crews")
def test_the_load_of_a_sender_lost_before_the_start_is_dealt_again(bench, serve, monkeypatch):
    def tell(worker_pool, sender, order, tell=LocalWorkerPool.tell):
        if sender == 0 and isinstance(order, Prepare):
            kill(worker_pool, sender)
        tell(worker_pool, sender, order)

    monkeypatch.setattr(LocalWorkerPool, "tell", tell)
    server = serve()
    ran = bench(server.url, "--processes 2 --concurrency 4 --requests 9")
    assert (ran.code, ran.level["requests"]["ok"], len(server.requests)) == (0, 9, 9)
    assert sorted(record.number for record in ran.records) == list(range(9))
    assert ("a sender was lost" in ran.warnings, "are missing" in ran.warnings) == (True, False)


def test_a_lost_senders_share_of_the_cap_is_not_spent_again(bench, serve, crews):
    def script(request):
        if request.number < 2:
            kill(crews[0], 0)
        return answer()

    options = "--processes 2 --concurrency 2,2 --requests 20 --max-total-tokens 500"
    ran = bench(serve(script).url, f"{options} --prompt hi --max-tokens 3")
    assert "Its whole share of --max-total-tokens counts as spent" in ran.warnings
    first, second = (level["requests"]["ok"] for level in ran.result["levels"])
    # Each costs 10 tokens, and 250 went with the sender.
    assert (first, 0 < second < 20) == (10, True)


@pytest.mark.usefixtures("crews")
def test_a_search_does_not_judge_a_level_that_lost_a_sender(tokenrig, serve, monkeypatch):
    def go(worker_pool, senders, go=LocalWorkerPool.go):
        if len(senders) == 2:
            kill(worker_pool, 1)
        return go(worker_pool, senders)

    monkeypatch.setattr(LocalWorkerPool, "go", go)
    options = "--processes 2 --max 2 --duration 100ms --slo latency_max<1m --json -"
    ran = tokenrig("capacity", serve(lambda _: [0.02, *answer()]).url, *options.split())
    verdicts = [probe["passed"] for probe in ran.result["capacity"]["probes"] if probe["load"] == 2]
    assert verdicts[0] is None
    assert len(verdicts) > 1
