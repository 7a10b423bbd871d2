import json
import signal
import time

import pytest

from tests.support.server import answer_on, wait_until
from tests.support.simulator import Simulator

PATH = "/v1/completions"


def body(tokens, stream=True):
    return {"prompt": "a", "max_tokens": tokens, "stream": stream}


def arrive(simulator, request):
    started = simulator.stats()["requests_started"]
    connection = simulator.send(PATH, request)
    wait_until(lambda: simulator.stats()["requests_started"] > started)
    return connection


def test_no_token_is_early():
    with Simulator("--ttft", "30ms", "--gap", "2.3ms") as simulator:
        start = time.monotonic()
        response = simulator.send(PATH, body(50)).getresponse()
        times = [time.monotonic() - start for line in response if b'" the"' in line]
        stats = simulator.stats()
    assert len(times) == stats["content_chunks"] == 50
    assert all(seconds >= 0.03 + k * 0.0023 for k, seconds in enumerate(times))
    assert stats["ttft_ms"]["p50"] >= 30
    assert stats["late_ms"]["mean"] >= 0
    assert start < stats["first_request_monotonic_s"] < stats["last_content_monotonic_s"]


def test_a_whole_reply_comes_when_its_last_token_would():
    with Simulator("--ttft", "30ms", "--gap", "5ms") as simulator:
        start = time.monotonic()
        timings = simulator.ask(PATH, body(11, stream=False)).json()["timings"]
        assert time.monotonic() - start >= 0.08
    assert (timings["queue_ms"], timings["prefill_ms"]) == (0, 30)
    assert timings["decode_ms"] >= 50


def test_stats_admit_it_when_the_simulator_falls_behind():
    with Simulator("--ttft", 0, "--gap", "1ms") as simulator:
        connection = arrive(simulator, body(1_000_000))
        simulator.process.send_signal(signal.SIGSTOP)
        time.sleep(0.5)
        simulator.process.send_signal(signal.SIGCONT)
        wait_until(lambda: (simulator.stats()["late_ms"]["max"] or 0) >= 250)
        connection.close()


def test_many_streams_at_once_all_end_and_a_reset_forgets_them():
    with Simulator("--ttft", "5ms", "--gap", "1ms") as simulator:
        connections = [simulator.send(PATH, body(n)) for n in range(1, 101)]
        assert [len(answer_on(c).events) - 2 for c in connections] == list(range(1, 101))
        before, after = simulator.stats(reset=True), simulator.stats()
    assert (before["requests_completed"], before["content_chunks"]) == (100, 5050)
    assert (before["ttft_ms"]["count"], before["gap_ms"]["count"]) == (100, 4950)
    assert (after["requests_started"], after["peak_streams"]) == (0, 0)
    assert after["ttft_ms"]["p50"] is None


def test_requests_beyond_the_slots_wait_in_order():
    with Simulator("--slots", 1, "--ttft", "20ms", "--gap", "1h") as simulator:
        holder, first, second, last = (arrive(simulator, body(n)) for n in (2, 1, 1, 2))
        waited_from = time.monotonic()
        wait_until(lambda: simulator.stats()["content_chunks"] == 1)
        waited_ms = (time.monotonic() - waited_from) * 1000
        holder.close()
        # Had `last` gone before them, it would keep the slot for an hour.
        timings = [json.loads(answer_on(c).events[-2])["timings"] for c in (first, second)]
        last.close()
    assert timings[0]["queue_ms"] >= waited_ms
    assert timings[1]["queue_ms"] >= waited_ms + 20
    assert all(each["prefill_ms"] >= 20 for each in timings)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot_or_its_place(stream):
    with Simulator("--slots", 1, "--ttft", 0, "--gap", "1h") as simulator:
        holder, waiter, last = (arrive(simulator, body(n, stream)) for n in (2, 2, 1))
        waiter.close()
        wait_until(lambda: simulator.stats()["requests_aborted"] == 1)
        holder.close()
        assert answer_on(last).status == 200
        stats = simulator.stats()
    assert (stats["requests_aborted"], stats["requests_completed"]) == (2, 1)
    assert (stats["active_streams"], stats["peak_streams"]) == (0, 3 * stream)


def test_a_stream_outlives_a_crowd_that_left():
    with Simulator("--slots", 2, "--ttft", 0, "--gap", "1h") as simulator:
        stayer = arrive(simulator, body(2))
        for _ in range(100):
            arrive(simulator, body(2, stream=False)).close()
        assert simulator.ask(PATH, body(1)).status == 200
        assert simulator.stats()["active_streams"] == 1
        stayer.close()


def test_a_client_that_does_not_read_is_waited_for_and_holds_up_nobody(instant):
    instant.stats(reset=True)
    request = body(50_000) | {"model": "m" * 1000}
    slow = instant.send(PATH, request)
    wait_until(lambda: instant.stats()["write_stalls"])
    assert instant.ask(PATH, body(3)).status == 200
    assert instant.stats()["content_chunks"] < 50_000
    assert answer_on(slow).body.count(b'" the"') == 50_000
