"""Servers that refuse a part of the request, as hosted providers do."""

import json
import signal

import pytest

import tokenrig as library
from tests.support.bench import finished, started, stored
from tests.support.scripted_server import DONE, HANG, answer, event, refuse, stream, whole
from tests.support.server import wait_until

NO_USAGE = "stream_options is left out"
RENAMED = "max_tokens is sent as max_completion_tokens"
WORDINGS = {
    "named": lambda name: refuse(400, f"Unrecognized request argument supplied: {name}"),
    "nameless": lambda _: refuse(422, "Invalid request."),
    "in a stream": lambda _: stream(
        event({"error": {"type": "invalid_request_error", "message": "Bad."}}), DONE
    ),
}


def refusing(*words, how="named", then=answer):
    def script(request):
        found = [word for word in words if f'"{word}"' in json.dumps(request.body)]
        return WORDINGS[how](found[0]) if found else then(request)

    return script


def accepted(server, *words):
    bodies = [request.body for request in server.requests]
    return [body for body in bodies if not any(f'"{w}"' in json.dumps(body) for w in words)]


def is_probe(body):
    return "JSON?" in json.dumps(body)


def dataset(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "--dataset rows.jsonl"


@pytest.mark.parametrize(
    ("how", "load"),
    [
        ("named", "--concurrency 1"),
        ("nameless", "--concurrency 6 --processes 2"),
        ("in a stream", "--rate 200"),
        ("named", "--endpoint completions --concurrency 2"),
    ],
)
def test_a_refusal_of_our_own_addition_is_learnt_and_not_measured(bench, serve, how, load):
    server = serve(refusing("stream_options", how=how))
    ran = bench(server.url, f"{load} --requests 6")
    assert (ran.code, ran.level["requests"]) == (0, {"ok": 6, "failed": 0, "cancelled": 0})
    assert ran.result["adjustments"] == [NO_USAGE]
    assert NO_USAGE in ran.warnings
    assert len(ran.records) == 6
    probe, *measured = accepted(server, "stream_options")
    assert (is_probe(probe), probe["max_tokens"]) == (True, 16)
    assert [body["max_tokens"] for body in measured] == [128] * 6


def test_only_the_change_that_was_needed_is_kept(bench, serve, tokenrig, tmp_path):
    server = serve(refusing("max_tokens", how="nameless"))
    ran = bench(server.url, "--requests 1 --warmup 1 --concurrency 1,2 --html report.html")
    assert (ran.code, ran.result["adjustments"]) == (0, [RENAMED])
    assert [level["warmup_requests"]["failed"] for level in ran.result["levels"]] == [0, 0]
    last = server.requests[-1].body
    assert (last["max_completion_tokens"], "stream_options" in last) == (128, True)
    assert RENAMED in (tmp_path / "report.html").read_text()
    shown = tokenrig("runs", "show", "last")
    assert RENAMED in " ".join((shown.out + shown.err).split())


def test_a_server_that_accepts_the_requests_gets_no_other(bench, serve):
    server = serve()
    ran = bench(server.url, "--requests 4 --turns 2")
    assert (len(server.requests), "adjustments" in ran.result) == (4, False)


def test_what_only_a_late_row_holds_is_learnt_before_the_load(bench, serve, tmp_path):
    asked = {"role": "user", "content": "a private prompt"}
    thought = {"role": "assistant", "content": "private", "reasoning_content": "private"}
    tool = {"type": "function", "function": {"name": "private", "parameters": {"type": "object"}}}
    rows = [{"messages": [asked]}] * 3 + [
        {"messages": [{"role": "developer", "content": "private"}, asked]},
        {"messages": [asked, thought, asked], "tools": [tool], "prompt_cache_key": "k"},
    ]
    words = "developer", "reasoning_content", "prompt_cache_key"
    server = serve(refusing(*words, how="nameless"))
    ran = bench(server.url, f"{dataset(tmp_path, rows)} --requests 5")
    assert (ran.code, ran.level["requests"]["ok"]) == (0, 5)
    assert [any(word in clause for word in words) for clause in ran.result["adjustments"]] == [
        True
    ] * 3
    bodies = [json.dumps(request.body) for request in server.requests]
    assert ["private" in body for body in bodies] == [False] * (len(bodies) - 5) + [True] * 5


@pytest.mark.parametrize(
    ("option", "word", "remedy"),
    [
        ("--ignore-eos", "ignore_eos", "leave --ignore-eos out"),
        ("--thinking off", "chat_template_kwargs", "Leave --thinking out"),
        ('--extra {"user":"ann"}', "user", "--extra are never changed"),
    ],
)
def test_what_was_asked_for_is_never_dropped(bench, serve, option, word, remedy):
    def script(request):
        found = [name for name in ("stream_options", word) if name in request.body]
        return refuse(400, f"Unknown field {found[0]}.") if found else answer()

    server = serve(script)
    ran = bench(server.url, f"{option} --duration 1h")
    assert (ran.code, ran.result["status"]) == (1, "failed")
    assert f"Unknown field {word}." in ran.result["error"]
    assert remedy in ran.result["error"]
    assert all(word in request.body for request in server.requests)


def test_the_refusal_that_matters_is_told_though_no_two_are_worded_alike(bench, serve):
    def script(request):
        field = "stream_options" if "stream_options" in request.body else "ignore_eos"
        return refuse(400, f"Unknown field {field} (request {request.number}).")

    ran = bench(serve(script).url, "--ignore-eos --duration 1h")
    assert (ran.code, "Unknown field ignore_eos" in ran.result["error"]) == (1, True)


def test_refusals_beside_a_request_that_is_accepted_are_measured(bench, serve):
    def script(request):
        if request.number:
            return refuse(400)
        wait_until(lambda: len(server.requests) == 6)
        return answer()

    server = serve(script)
    ran = bench(server.url, "--concurrency 6 --processes 2 --requests 6")
    assert (ran.level["requests"]["ok"], ran.level["errors"]) == (1, {"http_400": 5})
    assert len(server.requests) == 6


def test_a_limit_that_is_too_high_is_not_cut(bench, serve):
    server = serve(lambda _: refuse(400, "max_tokens must be at most 4096."))
    ran = bench(server.url, "--max-tokens 9000 --duration 1h")
    assert (ran.code, "Give a --max-tokens" in ran.result["error"]) == (1, True)
    assert {request.body["max_tokens"] for request in server.requests} == {9000}


def test_probes_count_against_the_cap_on_tokens(bench, serve):
    server = serve(refusing("stream_options"))
    ran = bench(server.url, "--input-tokens 4 --max-tokens 3 --duration 1h --max-total-tokens 300")
    # Each reply reports 10 tokens.
    assert len(accepted(server, "stream_options")) == ran.level["requests"]["ok"] + 1
    assert f"having spent {10 * (ran.level['requests']['ok'] + 1)} of 300" in ran.warnings


def test_a_quota_that_refuses_a_probe_is_waited_out(bench, serve):
    refusals = [refuse(429, retry_after_ms=1)]
    server = serve(
        refusing("stream_options", then=lambda _: refusals.pop() if refusals else answer())
    )
    assert bench(server.url, "--requests 1").level["requests"]["ok"] == 1


def test_ctrl_c_ends_a_probe(serve, tmp_path):
    server = serve(refusing("stream_options", then=lambda _: [HANG]))
    with started(server.url, "--duration 1h", tmp_path) as process:
        wait_until(lambda: server.hanging)
        process.send_signal(signal.SIGINT)
        ran = finished(process)
    assert (ran.code, ran.result["status"], ran.result["levels"]) == (130, "stopped", [])


def test_a_search_learns_too(tokenrig, serve):
    server = serve(refusing("stream_options"))
    options = "--slo latency_p95<1m --max 1 --duration 100ms --json -"
    result = tokenrig("capacity", server.url, *options.split()).result
    assert result["adjustments"] == [NO_USAGE]
    assert {level["requests"]["failed"] for level in result["levels"]} == {0}


def test_the_library_learns_on_responses(serve):
    text = {"type": "message", "content": [{"type": "output_text", "text": "a"}]}
    reply = whole(200, {"object": "response", "status": "completed", "output": [text]})
    server = serve(refusing("store", then=lambda _: reply))
    run = library.bench(f"{server.url}/v1/responses", requests=2, no_stream=True)
    assert (run.status, run.adjustments) == ("completed", ["store is left out"])
    assert stored()[0].adjustments == run.adjustments


def test_a_rows_hint_is_learnt_on_messages(bench, serve, tmp_path):
    content = [{"type": "text", "text": "a"}]
    reply = whole(200, {"type": "message", "content": content, "stop_reason": "end_turn"})
    server = serve(refusing("service_tier", then=lambda _: reply))
    body = {"messages": [{"role": "user", "content": "hi"}], "service_tier": "flex"}
    rows = [{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}]
    ran = bench(f"{server.url}/v1/messages", f"{dataset(tmp_path, rows)} --requests 1 --no-stream")
    assert (ran.code, ran.result["adjustments"]) == (0, ["service_tier is left out"])


def test_gpt_6_is_a_reasoning_model(bench, serve):
    server = serve()
    bench(server.url, "--model gpt-6 --requests 1 --temperature 0")
    (request,) = server.requests
    assert request.body["max_completion_tokens"] == 128
    assert request.body.keys().isdisjoint({"max_tokens", "temperature"})
