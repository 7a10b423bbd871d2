import threading

import pytest

from tests.support.bench import first_then_answers
from tests.support.scripted_server import CLOSE, DONE, answer, delta, refuse, stream, usage


def test_each_level_really_has_its_users_at_once_with_prompts_of_their_own(bench, serve):
    barriers = {count: threading.Barrier(count, timeout=30) for count in (1, 2, 4)}
    users_at = [1] * 2 + [2] * 4 + [4] * 8

    def together(request):
        barriers[users_at[request.number]].wait()
        return answer()

    server = serve(together)
    levels = bench(server.url, "--concurrency 1,2,4 --requests-per-user 2").result["levels"]
    seen = [(level["requests"]["ok"], level["client"]["peak_in_flight"]) for level in levels]
    assert seen == [(2, 1), (4, 2), (8, 4)]
    assert len({r.body["messages"][0]["content"].split()[0] for r in server.requests}) == 14


def test_times_are_no_less_than_the_server_took(bench, serve):
    server = serve(lambda _: stream(delta(""), 0.1, delta("a"), 0.1, delta("b"), DONE))
    level = bench(server.url, "--requests 1").level
    assert level["ttft_ms"]["min"] >= 100
    assert level["duration_s"] * 1000 >= level["latency_ms"]["min"] - 0.001 >= 200


def test_warm_up_requests_are_recorded_outside_the_figures(bench, serve):
    server = serve(first_then_answers(refuse(500)))
    ran = bench(server.url, "--warmup 3 --requests 2")
    assert ran.level["warmup_requests"] == {"ok": 2, "failed": 1, "cancelled": 0}
    assert (ran.level["errors"], ran.level["output_tokens"], len(server.requests)) == ({}, 6, 5)
    assert "1 of 3 warm-up requests failed" in ran.warnings


def test_requests_in_flight_finish_when_the_duration_ends(bench, serve):
    server = serve(lambda _: stream(delta("a"), 0.2, DONE))
    level = bench(server.url, "--concurrency 3 --duration 50ms").level
    assert level["requests"] == {"ok": 3, "failed": 0, "cancelled": 0}


def test_a_timed_level_records_every_request_that_it_sends(bench, serve):
    server = serve()
    level = bench(server.url, "--concurrency 2 --duration 0.5").level
    assert level["requests"]["ok"] == len(server.requests) > 2


def test_fewer_requests_than_users_is_pointed_out(bench, serve):
    ran = bench(serve().url, "--concurrency 8 --requests 3")
    assert ran.level["requests"]["ok"] == 3
    assert "fewer requests than users" in ran.warnings


def test_connections_are_kept_alive(bench, serve):
    server = serve(lambda _: stream(delta("a"), 0.1, DONE))
    bench(server.url, "--requests 6")
    assert server.requests[-1].connection == server.requests[-2].connection


def test_a_server_that_closes_unannounced_after_each_stream_loses_no_request(bench, serve):
    server = serve(lambda _: [*answer(), CLOSE])
    assert bench(server.url, "--concurrency 2 --requests 10").level["requests"]["ok"] == 10


def test_a_user_waits_out_retry_after(bench, serve):
    server = serve(first_then_answers(refuse(429, retry_after_ms=300)))
    assert bench(server.url, "--requests 2").level["errors"] == {"http_429": 1}
    assert server.requests[1].time - server.requests[0].time >= 0.3


@pytest.mark.parametrize("length", ["--requests 4", "--requests-per-user 1", "--duration 0.1"])
def test_nobody_waits_out_retry_after_with_nothing_left_to_send(bench, serve, length):
    server = serve(first_then_answers(refuse(429, retry_after=3600)))
    assert bench(server.url, f"--concurrency 2 {length}").level["errors"] == {"http_429": 1}


def test_several_senders_share_the_users_and_the_requests(bench, serve, tmp_path):
    together = threading.Barrier(5, timeout=30)

    def at_first_together(request):
        if request.number < 5:
            together.wait()
        return answer()

    (tmp_path / "rows.txt").write_text("".join(f"row {number}\n" for number in range(23)))
    server = serve(at_first_together)
    ran = bench(server.url, "--concurrency 5 --requests 23 --processes 3 --dataset rows.txt")
    assert (ran.level["requests"]["ok"], ran.level["client"]["peak_in_flight"]) == (23, 5)
    assert len({request.body["messages"][0]["content"] for request in server.requests}) == 23
    assert sorted(record.number for record in ran.records) == list(range(23))
    assert {record.user for record in ran.records} == set(range(5))


def test_in_a_ramp_users_join_one_by_one(bench, serve):
    ran = bench(serve().url, "--concurrency 4 --ramp 800ms --requests-per-user 1")
    starts = {record.user: record.start_s for record in ran.records}
    # Only a lower bound holds on a busy machine, and the first user may itself be late.
    assert sorted(starts, key=starts.get) == [0, 1, 2, 3]
    assert starts[3] - starts[0] > 0.3


def spending(request):
    return stream(delta("a", "length"), usage(50, request.body["max_tokens"]), DONE)


@pytest.mark.parametrize(
    "load", ["--concurrency 4,8", "--concurrency 4 --processes 2", "--rate 200 --warmup 2"]
)
def test_a_run_spends_most_of_its_cap_and_no_more(bench, serve, load):
    server = serve(spending)
    options = "--duration 1h --input-tokens 40 --max-tokens 50 --max-total-tokens 2000"
    ran = bench(server.url, f"{load} {options}")
    ending = (1, "failed") if "," in load else (0, "completed")
    assert (ran.code, ran.result["status"], len(ran.result["levels"])) == (*ending, 1)
    assert 1400 <= 100 * len(server.requests) <= 2000
    assert f"spent {100 * len(server.requests):,} of 2,000" in ran.warnings


def test_without_usage_a_request_costs_the_most_that_it_could(bench, serve):
    server = serve(lambda _: stream(delta("a"), DONE))
    bench(server.url, "--prompt hi --requests 99 --max-tokens 1000 --max-total-tokens 3500")
    assert len(server.requests) == 3


def test_a_cap_too_low_for_one_request_sends_none(bench, serve):
    server = serve()
    ran = bench(server.url, "--max-total-tokens 10")
    assert (ran.code, server.requests) == (1, [])
    assert "--max-total-tokens left no room" in ran.err


def test_retry_after_holds_from_one_level_to_the_next(bench, serve):
    server = serve(first_then_answers(refuse(429, retry_after_ms=1200)))
    bench(server.url, "--concurrency 1,1 --requests 1")
    assert server.requests[1].time - server.requests[0].time >= 1.2


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("--think-time 1h --duration 10m", "of the 600 s asked"),
        ("--concurrency 4 --ramp 10m --requests 4", "before the ramp reached"),
    ],
)
def test_a_level_that_ends_sooner_than_asked_says_so(bench, serve, options, warning):
    assert warning in bench(serve().url, options).warnings
