"""Request ids, the log and the metrics."""

import json
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.datastructures import Headers

from tests.support.server import TOKENRIG, Server, environment, wait_until
from tests.support.smol import SMOL
from tokenrig.server.request_record import RequestRecord

CONFIG = f"""
[server]
log_format = "json"

[models.chat]
source = "{SMOL}"
aliases = ["alias"]
slots = 1
context = 2048
cache_tokens = 2048

[models.broken]
source = "absent.gguf"
fallback = ["chat"]
"""
PRIVATE = {"model": "alias", "prompt": "my private words, one, two,", "max_tokens": 3, "seed": 1}
ENDLESS = {"model": "chat", "prompt": "a", "ignore_eos": True, "max_tokens": 2000, "stream": True}
TRACE = "0af7651916cd43dd8448eb211c80319c"
PARENT = f"00-{TRACE}-b7ad6b7169203331-01"


@pytest.fixture(scope="module")
def watched(smol):
    with Server("chat", config=CONFIG) as server:
        yield server


def line_of(server, id):
    def lines():
        entries = (json.loads(line) for line in server.log.split("\n")[:-1] if line[:1] == "{")
        return [entry for entry in entries if entry.get("request_id") == id]

    (line,) = wait_until(lines)
    return line


def metrics(server):
    families = text_string_to_metric_families(server.ask("/metrics").body.decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("tokenrig_"), *s.labels.values()): s.value for s in samples}


def test_a_request_has_one_line_with_its_figures_and_no_prompt(watched):
    answer = watched.ask("/v1/completions?key=hush", PRIVATE, {"traceparent": PARENT})
    line, usage = line_of(watched, answer.headers["x-request-id"]), answer.json()["usage"]
    assert (line["status"], line["model"], line["trace_id"]) == (200, "chat", TRACE)
    assert (line["input_tokens"], line["output_tokens"]) == (usage["prompt_tokens"], 3)
    assert line["queue_ms"] < line["ttft_ms"] < line["duration_ms"]
    assert not re.search("private|hush", watched.log)


def test_what_is_said_before_the_configuration_is_read_is_json_too(watched):
    assert json.loads(watched.log.partition("\n")[0])["message"] == "Using tokenrig.toml"


def test_a_callers_id_comes_back_even_with_a_refusal(watched):
    answer = watched.ask("/nowhere", headers={"x-request-id": "mine-1"})
    assert (answer.headers["x-request-id"], line_of(watched, "mine-1")["status"]) == ("mine-1", 404)


def test_the_metrics_count_what_replies_report(watched):
    before = metrics(watched)
    answers = [watched.ask("/v1/completions", PRIVATE) for _ in range(2)]
    line_of(watched, watched.ask("/v1/completions", {"model": "x"}).headers["x-request-id"])
    after, usages = metrics(watched), [answer.json()["usage"] for answer in answers]
    expected = {
        ("requests_total", "chat", "/v1/completions", "200"): 2,
        ("requests_total", "", "/v1/completions", "400"): 1,
        ("input_tokens_total", "chat"): sum(usage["prompt_tokens"] for usage in usages),
        ("output_tokens_total", "chat"): 6,
        ("cached_tokens_total", "chat"): sum(
            usage["prompt_tokens_details"]["cached_tokens"] for usage in usages
        ),
        ("time_to_first_token_seconds_count", "chat"): 2,
        ("queue_time_seconds_count", "chat"): 2,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert after["model_loads_total", "chat", "ok"] == after["model_loaded", "chat"] == 1
    assert 0 < after["cache_used_tokens", "chat"] < after["cache_capacity_tokens", "chat"] == 2048


def test_the_queue_shows_and_a_client_that_left_is_a_499(watched):
    def queue():
        now = metrics(watched)
        names = ("requests_in_flight", "sequences_running", "sequences_waiting")
        return [now[name, "chat"] for name in names]

    ids = ("left-1", "left-2", "left-3")
    connections = [watched.send("/v1/completions", ENDLESS, {"x-request-id": id}) for id in ids]
    wait_until(lambda: queue() == [3, 1, 2])
    for connection in connections:
        connection.close()
    wait_until(lambda: queue() == [0, 0, 0])
    assert [line_of(watched, id)["status"] for id in ids] == [499] * 3


def test_a_fallbacks_answer_names_it_and_is_counted(watched):
    answer = watched.ask("/v1/completions", PRIVATE | {"model": "broken"})
    line = line_of(watched, answer.headers["x-request-id"])
    assert (answer.json()["model"], line["model"], line["fallback"]) == ("chat", "broken", "chat")
    assert answer.headers["x-tokenrig-fallback"] == "chat"
    now = metrics(watched)
    assert now["fallbacks_total", "chat", "broken"] == 1
    assert now["model_loads_total", "broken", "failed"] == 1


def test_text_lines_keep_a_clients_text_in_quotes_and_show_prompts_if_asked():
    config = '[server]\nlog_prompts = true\n[models.m]\nsource = "absent.gguf"'
    with Server(config=config) as server:
        server.ask("/a%0Astatus=200%1B")
        server.ask("/v1/completions", {"prompt": "my words"})
        wait_until(lambda: '"my words"' in server.log)
        assert r'path="/a\nstatus=200\u001b" status=404' in server.log


def test_a_log_that_nobody_reads_stops_neither_requests_nor_the_exit(tmp_path):
    (tmp_path / "tokenrig.toml").write_text('[models.m]\nsource = "absent.gguf"')
    command = [*TOKENRIG, "serve", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE) as run:
        try:
            lines = (re.search(rb"(http://\S+)/v1", line) for line in run.stderr)
            server = Server.at(next(filter(None, lines))[1].decode())
            assert {server.ask("/" + "x" * 200).status for _ in range(600)} == {404}
            run.terminate()
            assert run.wait(30) == 0
        finally:
            run.kill()


@pytest.mark.parametrize(
    ("parent", "kept"),
    [
        (PARENT, True),
        (f"01{PARENT[2:]}-more", True),
        (f"{PARENT}-more", False),
        (f"ff{PARENT[2:]}", False),
        (PARENT.replace(TRACE, "0" * 32), False),
        (PARENT.upper(), False),
    ],
)
def test_only_a_valid_trace_is_passed_on(parent, kept):
    record = RequestRecord.of(
        Headers({"traceparent": parent, "tracestate": "a=1", "x-request-id": "a b"})
    )
    trace = {"traceparent": parent, "tracestate": "a=1"} if kept else {}
    assert record.trace == trace | {"x-request-id": record.id}
    assert record.id.startswith("req_")
