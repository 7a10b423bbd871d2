import json
import signal
import subprocess
import sys

import pytest

from tests.support import simulator as simulating
from tests.support.bench import stored
from tests.support.server import TOKENRIG, environment
from tests.support.simulator import Simulator
from tokenrig.loadtest.capacity import quota

# A reply takes 0.25 s, so a request that waits for a slot misses the SLO.
QUICK = ("--slo", "ttft_p95<200ms", "--max-tokens", "24", "--duration", "0.3s", "--json", "-")


@pytest.fixture(scope="module")
def slots():
    with Simulator("--slots", 3, "--ttft", "20ms") as simulator:
        yield simulator


def test_the_slots_are_found_and_every_command_shows_them(tokenrig, slots, tmp_path):
    ran = tokenrig("capacity", slots.url, *QUICK)
    found, levels = ran.result["capacity"], ran.result["levels"]
    assert (ran.code, ran.result["slo_met"]) == (0, True)
    assert (found["concurrency"], found["lowest_failed"], found["confirmed"]) == (3, 4, True)
    assert found["slo"] == "ttft_p95<200ms"
    assert levels[found["level"]]["concurrency"] == 3
    bodies = [record.transcript.request_body for record in ran.records]
    assert len(set(bodies)) == len(bodies)
    assert "Capacity: 3 users" in tokenrig("runs", "show", "last").out
    assert "capacity: 3 users" in tokenrig("runs", "list").out
    compared = json.loads(tokenrig("runs", "compare", "last", "last", "--json", "-").out)
    labels = [pair["label"] for pair in compared["levels"]]
    assert "3 users" in labels
    assert len(set(labels)) == len(labels)
    assert tokenrig("runs", "report", "last", "--output", "r.html").code == 0
    assert "Capacity: 3 users" in (tmp_path / "r.html").read_text()


def test_it_says_when_one_user_is_too_many(tokenrig, slots):
    ran = tokenrig("capacity", slots.url, *QUICK, "--slo", "latency_p50<100ms")
    assert (ran.code, ran.result["capacity"]["concurrency"]) == (1, None)
    assert "Even one user misses the SLOs" in ran.result["capacity"]["summary"]


def test_the_token_cap_holds_over_all_levels(tokenrig, slots):
    ran = tokenrig("capacity", slots.url, *QUICK, "--max-total-tokens", "1500")
    spent = sum((r.input_tokens or 0) + (r.output_tokens or 0) for r in ran.records)
    assert 0 < spent <= 1500
    assert not ran.result["capacity"]["finished"]
    assert (ran.code, ran.result["status"], ran.result["slo_met"]) == (1, "failed", None)
    assert "--max-total-tokens" in ran.warnings


def test_a_quota_on_tokens_is_met_and_named(tokenrig, monkeypatch):
    short_minute = (
        "from tokenrig.simulator import rate_limits; rate_limits.WINDOW_S = 1\n"
        "from tokenrig.cli.main import main; main()"
    )
    monkeypatch.setattr(simulating, "TOKENRIG", [sys.executable, "-c", short_minute])
    monkeypatch.setattr(quota, "WINDOW_S", 1)
    with Simulator("--tpm", 1000, "--rpm", 500, "--ttft", "5ms") as simulator:
        options = "--by rate --input-tokens 19 --max-tokens 1 --duration 0.2s --json -"
        ran = tokenrig("capacity", simulator.url, "--slo", "ttft_p50<1s", *options.split())
    found = ran.result["capacity"]
    assert found["quota"] == {"requests": 500, "tokens": 1000}
    assert found["limit"] == "tokens_quota"
    assert found["rate"] <= 50
    assert found["tokens_per_min"] == pytest.approx(20 * found["requests_per_min"])


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, "stopped"), (signal.SIGKILL, "interrupted")]
)
def test_a_search_that_is_ended_keeps_its_bracket(slots, sent, status):
    command = [*TOKENRIG, "capacity", slots.url, *QUICK]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        assert any("Measuring with" in line and "users" in line for line in process.stderr)
        process.send_signal(sent)
        process.communicate(timeout=60)
    result, _ = stored()
    assert (result.status, result.search.load, result.search.finished) == (status, 1, False)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("", "Give --slo"),
        ("--slo errors<1% --concurrency 4", "Use --by and --max"),
        ("--slo errors<1% --requests 4", "Use --duration"),
        ("--slo errors<1% --arrival poisson", "needs --by rate"),
        ("--slo errors<1% --max 2.5", "whole number"),
        ("--slo errors<1% --max nan", "--max must be"),
        ("--slo ttft_p95<1s --no-stream", "needs a stream"),
    ],
)
def test_options_that_do_not_apply_are_refused(tokenrig, slots, options, said):
    ran = tokenrig("capacity", slots.url, *options.split())
    assert ran.code == 2
    assert said in ran.err
