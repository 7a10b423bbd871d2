import contextlib
import json
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
from typing import NamedTuple

import pytest
import tokenizers

from tests.support.scripted_server import (
    CLOSE,
    DONE,
    HANG,
    ScriptedServer,
    answer,
    delta,
    event,
    refuse,
    stream,
    usage,
    whole,
)
from tests.support.server import TOKENRIG, environment, run_tokenrig, wait_until
from tests.support.smol import SMOL
from tokenrig.cli.main import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def result(self):
        return json.loads(self.out)

    @property
    def level(self):
        (level,) = self.result["levels"]
        return level

    @property
    def warnings(self):
        return " ".join(self.result["warnings"])


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs the command in this process. Options are split at spaces; further ones are not."""
    monkeypatch.chdir(tmp_path)

    def run(url, options="", *more, to="-"):
        output = ["--json", str(to)] if to else []
        monkeypatch.setattr(sys, "argv", ["", "bench", url, *options.split(), *more, *output])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(ScriptedServer(*given, **named))


def first_then_answers(steps):
    return lambda request: steps if request.number == 0 else answer()


def test_the_result_document_has_the_promised_names(bench, serve):
    ran = bench(serve().url, "--name first")
    result, level = ran.result, ran.level
    assert ran.code == 0
    assert " ".join(result) == "format id name status error started_at settings warnings levels"
    assert (result["format"], result["status"], result["name"]) == (1, "completed", "first")
    assert " ".join(result["settings"]) == (
        "url endpoint model concurrency requests requests_per_user duration_s warmup input_tokens "
        "prefix_tokens max_tokens temperature stream ignore_eos tokenizer seed"
    )
    assert " ".join(level) == (
        "concurrency rate duration_s requests errors warmup_requests input_tokens output_tokens "
        "cached_tokens chunks token_source requests_per_s output_tokens_per_s goodput_per_s "
        "ttft_ms first_answer_ms chunk_gap_ms tpot_ms latency_ms connect_ms start_delay_ms client"
    )
    assert " ".join(level["ttft_ms"]) == "mean min p50 p90 p95 p99 p999 max"
    assert " ".join(level["client"]) == "limited lag_ms merged_share peak_in_flight"
    assert level["requests"] == {"ok": 4, "failed": 0, "cancelled": 0}
    assert (level["input_tokens"], level["output_tokens"], level["chunks"]) == (28, 12, 12)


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


def test_by_default_only_what_every_server_knows_is_sent(bench, serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-unasked")
    server = serve()
    assert "same prompt" in bench(server.url, "--prompt 你好").warnings
    assert "Authorization" not in server.requests[0].headers
    assert server.requests[0].body == {
        "model": "m",
        "messages": [{"role": "user", "content": "你好"}],
        "max_tokens": 128,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_request_options_reach_the_server(bench, serve):
    server = serve()
    options = "--model x --endpoint completions --prompt hi --max-tokens 9 --temperature 0"
    more = '--ignore-eos --no-usage --extra {"top_k":4} --header X-A:b:c'
    ran = bench(f"{server.url}/base?v=1", f"{options} {more}")
    request = server.requests[0]
    assert (request.path, request.headers["X-A"]) == ("/base/completions?v=1", "b:c")
    assert request.body == {
        "model": "x",
        "prompt": "hi",
        "max_tokens": 9,
        "temperature": 0,
        "stream": True,
        "ignore_eos": True,
        "top_k": 4,
    }
    assert "shorter than the 9 tokens" in ran.warnings


def test_extra_fields_replace_and_remove_ours(bench, serve):
    server = serve()
    ran = bench(server.url, '--extra {"max_completion_tokens":3,"stream_options":null}')
    assert set(server.requests[0].body) == {"model", "messages", "stream", "max_completion_tokens"}
    assert ran.result["settings"]["max_tokens"] == 3


def test_unstreamed_requests_have_no_ttft(bench, serve):
    reply = {"choices": [{"message": {"content": "a"}}], "usage": {"completion_tokens": 1}}
    server = serve(lambda _: whole(200, reply))
    level = bench(server.url, "--no-stream").level
    assert (level["ttft_ms"], level["output_tokens"]) == (None, 4)
    assert server.requests[0].body["stream"] is False
    assert "stream_options" not in server.requests[0].body
    assert "streamed no text" in bench(server.url).warnings


def test_the_recorded_seed_repeats_a_runs_prompts(bench, serve):
    server, options = serve(), "--requests 1 --input-tokens 30 --prefix-tokens 20"
    seed = bench(server.url, options).result["settings"]["seed"]
    bench(server.url, f"{options} --seed {seed}")
    bench(server.url, options)
    first, repeated, new = (request.body["messages"] for request in server.requests)
    assert first == repeated
    assert first[0] != new[0]
    assert [(m["role"], len(m["content"].split())) for m in first] == [("system", 20), ("user", 10)]


def test_without_usage_a_tokenizer_counts_or_a_warning_says_that_chunks_did(bench, serve, tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))
    url = serve(lambda _: stream(delta("a b c"), DONE)).url
    level = bench(url, "--requests 1 --tokenizer words.json").level
    assert (level["input_tokens"], level["output_tokens"]) == (128, 3)
    assert "each chunk was counted as one token" in bench(url).warnings


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [
        (refuse(500), "", "http_500"),
        (refuse(400), "", "http_400"),
        ([CLOSE], "", "closed_early"),
        (stream(delta("a"), CLOSE), "", "closed_early"),
        (stream(delta("a"), event({"error": "x"}), DONE), "", "stream_error"),
        (stream(delta("a"), HANG), "--idle-timeout 1s", "stalled"),
        (stream(*[delta("a"), 0.05] * 200), "--timeout 1.5s --idle-timeout 1s", "timeout"),
    ],
)
def test_a_failure_is_named_and_not_retried_and_the_run_goes_on(
    bench, serve, steps, options, cause
):
    server = serve(first_then_answers(steps))
    ran = bench(server.url, f"--requests 3 {options}")
    assert (ran.code, ran.level["errors"], ran.level["requests"]["ok"]) == (0, {cause: 1}, 2)
    assert len(server.requests) == 3
    assert f"1 of 3 requests failed with {cause}" in ran.warnings


def test_a_stream_left_open_after_its_end_does_not_hold_the_user(bench, serve):
    server = serve(lambda _: stream(delta("a"), DONE, HANG))
    level = bench(server.url, "--requests 1 --idle-timeout 1h --timeout 1h").level
    assert level["requests"]["ok"] == 1


def test_a_user_waits_out_retry_after(bench, serve):
    server = serve(first_then_answers(refuse(429, retry_after_ms=300)))
    assert bench(server.url, "--requests 2").level["errors"] == {"http_429": 1}
    assert server.requests[1].time - server.requests[0].time >= 0.3


@pytest.mark.parametrize("length", ["--requests 4", "--requests-per-user 1", "--duration 0.1"])
def test_nobody_waits_out_retry_after_with_nothing_left_to_send(bench, serve, length):
    server = serve(first_then_answers(refuse(429, retry_after=3600)))
    assert bench(server.url, f"--concurrency 2 {length}").level["errors"] == {"http_429": 1}


def test_when_every_request_fails_the_report_says_why(bench, serve):
    ran = bench(serve(lambda _: refuse(503, "melted")).url)
    assert (ran.code, ran.result["status"], ran.level["errors"]) == (1, "failed", {"http_503": 4})
    assert "Error: No request succeeded. http_503: melted" in ran.err


@pytest.mark.parametrize(
    ("steps", "remedy"),
    [
        (refuse(401), "--api-key-env"),
        (refuse(404), "--model"),
        (whole(307, b"", location="/elsewhere"), "/elsewhere"),
        (whole(200, b"<html>", "text/html"), "web page"),
    ],
)
def test_a_wrong_url_key_or_model_ends_the_run_early(bench, serve, steps, remedy):
    server = serve(lambda _: steps)
    ran = bench(server.url, "--concurrency 4,8 --duration 1h")
    assert (ran.code, ran.result["status"]) == (1, "failed")
    assert remedy in ran.result["error"]
    assert ran.level["requests"]["failed"] == len(server.requests) <= 4


@pytest.mark.parametrize("options", ["", "--model m --duration 1h --warmup 2"])
def test_a_server_that_is_not_there_is_named(bench, options):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        ran = bench(f"127.0.0.1:{unused.getsockname()[1]}", f"{options} --timeout 2s")
    assert ran.code == 1
    assert "Cannot connect to 127.0.0.1" in ran.err


def test_with_several_models_the_user_must_choose(bench, serve):
    server = serve(models=["one", "two"])
    ran = bench(server.url)
    assert (ran.code, server.requests) == (2, [])
    assert "--model: one, two" in ran.err


def test_keys_and_escapes_that_a_server_repeats_reach_no_output(bench, serve, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret-1")
    server = serve(lambda r: refuse(401, f"[bold]\x1b[2J {r.path} {r.headers.values()}"))
    options = "--api-key-env MY_KEY --header X-Token:secret-2 --name [red]\x1b[2J"
    ran = bench(f"{server.url}/v1?key=secret-3", options)
    assert server.requests[0].headers["Authorization"] == "Bearer secret-1"
    assert "secret" not in ran.out + ran.err
    assert "\x1b" not in ran.out + ran.err
    assert "[bold]" in ran.err
    assert "[red]" in ran.err


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_is_verified(bench, serve, monkeypatch, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert", "key")
    server = serve(tls=context)
    ran = bench(server.url, "--model m")
    assert (ran.code, ran.level["errors"], server.requests) == (1, {"tls": 1}, [])
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert bench(server.url, "--concurrency 2").level["requests"]["ok"] == 8
    assert "not trusted" in bench(server.url.replace("127.0.0.1", "localhost")).err


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--concurrency 1,,2", "1,8,32"),
        ("--concurrency 0", "--concurrency must be at least 1"),
        ("--concurrency 1000000000", "open files"),
        ("--requests 0", "--requests must be at least 1"),
        ("--requests 2 --duration 1s", "just one of"),
        ("--duration soon", "30s"),
        ("--timeout 0", "--timeout"),
        ("--warmup -1", "--warmup"),
        ("--temperature nan", "--temperature"),
        ("--prompt hi --input-tokens 9", "either --prompt"),
        ("--prompt \udcff", "UTF-8"),
        ("--prefix-tokens 1000", "--input-tokens 1004"),
        ("--extra {a}", "not valid JSON"),
        ("--extra [1]", "not a JSON object"),
        ('--extra {"stream":false}', "--no-stream"),
        ("--header nocolon", "Name: value"),
        ("--header Content-Length:1", "Content-Length"),
        ("--api-key-env NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE is not set"),
        ("--endpoint completions", "The URL ends in"),
        ("--tokenizer ./missing", "no file or folder"),
        ("--json missing/result.json", "Cannot write"),
        ("--json .", "Cannot write"),
    ],
)
def test_bad_options_are_explained_before_any_request(bench, serve, monkeypatch, options, named):
    monkeypatch.setattr("tokenrig.loadtest.run.raise_open_file_limit", lambda wanted: 1024)
    server = serve()
    ran = bench(f"{server.url}/v1/chat/completions", options, to=None)
    assert (ran.code, ran.out, server.requests) == (2, "", [])
    assert named in ran.err


def test_a_run_that_never_starts_leaves_result_files_as_they_were(bench, serve, tmp_path):
    (tmp_path / "old").write_text("earlier")
    assert [bench(serve(models=[]).url, to=name).code for name in ("old", "new")] == [2, 2]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "earlier"}


def test_the_table_goes_with_a_result_file_and_fits_eighty_columns(bench, serve, tmp_path):
    server = serve(lambda _: stream(delta("a"), delta("b"), usage(5, 2), DONE), models=["m" * 99])
    ran = bench(server.url, "--concurrency 1,12 --requests-per-user 1", to="result.json")
    assert len(json.loads((tmp_path / "result.json").read_text())["levels"]) == 2
    rows = [line.replace("*", "").split()[:3] for line in ran.out.splitlines()]
    place = rows.index(["Users", "OK", "Failed"])
    assert rows[place + 1 : place + 3] == [["1", "1", "0"], ["12", "12", "0"]]
    assert max(map(len, ran.out.splitlines())) <= 80


@contextlib.contextmanager
def started(url, options, folder):
    command = [*TOKENRIG, "bench", url, *options.split(), "--json", "-"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment(), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process):
    out, err = process.communicate(timeout=60)
    return Ran(process.returncode, out, err)


def test_ctrl_c_cancels_what_is_in_flight_and_keeps_what_was_measured(serve, tmp_path):
    server = serve(lambda r: answer() if r.number < 3 else stream(delta("a"), HANG))
    with started(server.url, "--concurrency 2,4 --duration 1h", tmp_path) as process:
        wait_until(lambda: server.hanging == 2)
        process.send_signal(signal.SIGINT)
        ran = finished(process)
    assert (ran.code, ran.result["status"]) == (130, "stopped")
    assert ran.level["requests"] == {"ok": 3, "failed": 0, "cancelled": 2}
    assert "Traceback" not in ran.err


def test_a_tester_that_was_held_up_says_so(serve, tmp_path):
    def freeze_the_tester(request):
        if request.number == 0:
            process.send_signal(signal.SIGSTOP)
            yield 1.0
            process.send_signal(signal.SIGCONT)
        yield from answer()

    with started(serve(freeze_the_tester).url, "--requests 5", tmp_path) as process:
        ran = finished(process)
    assert ran.level["client"]["limited"]
    assert "the tester itself was a limit" in ran.warnings


def test_our_own_server_is_measured(server):
    options = "--concurrency 1,3 --requests-per-user 2 --input-tokens 40 --prefix-tokens 30"
    more = f"--max-tokens 6 --ignore-eos --temperature 0 --tokenizer {SMOL} --json -"
    ran = run_tokenrig("bench", server.url, *options.split(), *more.split())
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert result["settings"]["model"] == SMOL
    for level, count in zip(result["levels"], (2, 6), strict=True):
        assert (level["requests"]["ok"], level["output_tokens"]) == (count, 6 * count)
        # The chat template adds 14 tokens to these two messages.
        assert level["input_tokens"] == (40 + 14) * count
        assert level["cached_tokens"] >= 30 * count / 2
        assert 0 < level["ttft_ms"]["p50"] <= level["latency_ms"]["p50"]
