import contextlib
import csv
import json
import os
import signal
import subprocess
import threading

import pytest

from tests.support.bench import finished, started
from tests.support.scripted_server import (
    DONE,
    answer,
    delta,
    stream,
    usage,
    whole,
)
from tests.support.server import TOKENRIG, environment, run_tokenrig
from tests.support.simulator import Simulator
from tests.support.terminal import Terminal


def test_the_table_goes_with_a_result_file_and_fits_eighty_columns(bench, serve, tmp_path):
    server = serve(lambda _: stream(delta("a"), delta("b"), usage(5, 2), DONE), models=["m" * 99])
    ran = bench(server.url, "--concurrency 1,12 --requests-per-user 1", to="result.json")
    assert len(json.loads((tmp_path / "result.json").read_text())["levels"]) == 2
    rows = [line.replace("*", "").split()[:3] for line in ran.out.splitlines()]
    place = rows.index(["Users", "OK", "Failed"])
    assert rows[place + 1 : place + 3] == [["1", "1", "0"], ["12", "12", "0"]]
    assert max(map(len, ran.out.splitlines())) <= 80


def test_a_tester_that_was_held_up_says_so(serve, tmp_path):
    def freeze_the_tester(request):
        if request.number == 0:
            os.killpg(process.pid, signal.SIGSTOP)
            yield 1.0
            os.killpg(process.pid, signal.SIGCONT)
        yield from answer()

    with started(
        serve(freeze_the_tester).url, "--requests 5", tmp_path, process_group=0
    ) as process:
        ran = finished(process)
    assert ran.level["client"]["limited"]
    assert "the tester itself was a limit" in ran.result["warnings"][0]
    assert "--processes" in ran.result["warnings"][0]


def test_the_result_document_has_the_promised_names(bench, serve):
    ran = bench(serve().url, "--name first --duration 1.2s --think-time 10ms --slo errors<1%")
    result, level = ran.result, ran.level
    assert (ran.code, result["format"], result["status"]) == (0, 1, "completed")
    names = [
        (
            result,
            "format id name status error started_at ended_at settings slo_met warnings levels",
        ),
        (
            result["settings"],
            "url endpoint model concurrency rate arrival burstiness ramp_s trace trace_speed "
            "requests requests_per_user duration_s warmup max_total_tokens prompt dataset "
            "dataset_digest input_tokens input_tokens_max prefix_tokens turns think_time_s "
            "max_tokens temperature stream ignore_eos usage thinking reasoning_model extra "
            "header_names proxy timeout_s idle_timeout_s slo tokenizer seed processes ray nodes",
        ),
        (
            level,
            "concurrency rate duration_s requests errors finish_reasons warmup_requests "
            "input_tokens output_tokens cached_tokens reasoning_tokens max_tokens characters "
            "chunks token_source requests_per_s output_tokens_per_s goodput_per_s ttft_ms "
            "first_answer_ms chunk_gap_ms tpot_ms latency_ms connect_ms start_delay_ms queue_ms "
            "prefill_ms ttft_rest_ms per_request per_second per_minute slos client",
        ),
        (level["requests"], "ok failed cancelled"),
        (level["ttft_ms"], "mean min p50 p90 p95 p99 p999 max"),
        (level["slos"][0], "slo value met"),
        (level["per_request"], "chunks input_tokens output_tokens characters output_tokens_per_s"),
        (
            level["per_second"],
            "requests input_tokens output_tokens total_tokens characters active_users",
        ),
        (
            level["client"],
            "limited reason lag_ms merged_share cpu_share peak_in_flight mean_in_flight "
            "scheduled_per_s sent_per_s recording_lag_s",
        ),
    ]
    for document, promised in names:
        assert " ".join(document) == promised


def test_a_missed_slo_is_exit_code_1_for_a_completed_run(bench, serve):
    url = serve(lambda _: stream(0.02, delta("a"), DONE)).url
    assert bench(url, "--slo ttft_p95<1m").code == 0
    ran = bench(url, "--slo ttft_p95<1m --slo latency_p50<10ms")
    assert (ran.code, ran.result["status"], ran.result["slo_met"]) == (1, "completed", False)
    assert ran.level["goodput_per_s"] == 0
    assert "MISSED latency_p50<10ms" in ran.err


def test_a_queue_at_the_server_shows_in_the_split_of_ttft(bench):
    with Simulator("--slots", "1", "--ttft", "50ms") as server:
        level = bench(server.url, "--concurrency 3 --max-tokens 1").level
    assert level["prefill_ms"]["min"] >= 50
    assert level["queue_ms"]["max"] >= 50
    assert level["ttft_rest_ms"]["min"] > -1


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (stream(delta("he"), 0.1, delta("llo\x1b"), DONE), ""),
        (whole(200, {"choices": [{"message": {"content": "hello\x1b"}}]}), "--no-stream"),
    ],
)
def test_one_users_replies_are_echoed(bench, serve, steps, options):
    ran = bench(
        serve(lambda _: steps).url, f"--show --concurrency 3 --requests-per-user 2 {options}"
    )
    assert ran.err.count("hello\\x1b\n") == 2
    assert ran.level["requests"]["ok"] == 6


def test_real_runs_are_reported_compared_and_exported(bench, tokenrig, tmp_path):
    options, ids = "--concurrency 4 --requests 40 --max-tokens 3 --html page.html", []
    for ttft in ("10ms", "150ms"):
        with Simulator("--ttft", ttft, "--gap", "1ms") as server:
            ids.append(bench(server.url, options).result["id"])
    assert ids[1] in (tmp_path / "page.html").read_text()
    assert tokenrig("runs", "compare", *ids, "--fail-on-regression").code == 1
    tokenrig("runs", "export", "last", "--chunks", "-o", "chunks.csv")
    rows = list(csv.DictReader((tmp_path / "chunks.csv").read_text().splitlines()))
    assert len(rows) == 120
    assert min(float(row["time_ms"]) for row in rows) >= 150


@pytest.mark.parametrize(("kind", "progress"), [("xterm", "2 of 3 requests"), ("dumb", "3 sent")])
def test_progress_is_shown_while_a_level_runs(serve, tmp_path, kind, progress):
    seen = threading.Event()

    def the_last_once_seen(request):
        if request.number == 2:
            seen.wait(60)
        return answer()

    arguments = "bench", serve(the_last_once_seen).url, "--requests", "3"
    with contextlib.closing(Terminal(*arguments, cwd=tmp_path, kind=kind)) as terminal:
        shown = terminal.read_through(progress)
        seen.set()
        terminal.read_through("1 user: 3 ok, 0 failed")
    assert ("\x1b[" in shown) == (kind == "xterm")


@pytest.mark.parametrize("redirection", [">&-", "2>&-", "2>/dev/full", "2>&1 | true"])
def test_a_screen_that_is_closed_or_full_loses_no_run(serve, tmp_path, redirection):
    script = f'("$@" bench {serve().url} --json result.json; echo $? > code) {redirection}'
    variables = environment(PYTHONUNBUFFERED="")
    subprocess.run(["sh", "-c", script, "sh", *TOKENRIG], cwd=tmp_path, env=variables)
    assert (tmp_path / "code").read_text() == "0\n"
    assert json.loads((tmp_path / "result.json").read_text())["status"] == "completed"


def test_dev_stdout_gets_the_document_alone(serve):
    ran = run_tokenrig("bench", serve().url, "--json", "/dev/stdout")
    assert json.loads(ran.stdout)["status"] == "completed"
