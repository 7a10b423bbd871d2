"""Load tests of Responses and Messages, and the simulator's side of them."""

import json
import random
from itertools import accumulate
from types import SimpleNamespace

import anthropic
import msgspec
import openai
import pytest

import tokenrig
from tests.support.api_streams import STREAMS, event, exchange
from tests.support.simulator import Simulator
from tokenrig.console.runs import request_detail
from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.loadtest.datasets.reader import read_rows
from tokenrig.loadtest.recording.reply_reader import Reply, call_text
from tokenrig.loadtest.sender.connection import _has_last_event
from tokenrig.loadtest.sender.sender import pending
from tokenrig.loadtest.sender.token_budget import TokenBudget
from tokenrig.loadtest.target import Target
from tokenrig.loadtest.workload.translation import TRANSLATIONS
from tokenrig.protocol.anthropic.request import MessagesRequest
from tokenrig.protocol.chunks import ReportedUsage
from tokenrig.protocol.responses.request import ResponseRequest

both = pytest.mark.parametrize("endpoint", ["responses", "messages"])
HI = [{"role": "user", "content": "a b c"}]


@both
def test_a_reply_reads_the_same_however_it_is_split(endpoint):
    body, chance = b"".join(STREAMS[endpoint]), random.Random(0)
    ends = list(accumulate(map(len, STREAMS[endpoint])))
    for count in (0, len(body) - 1, *range(1, 60)):
        cuts = [*sorted(chance.sample(range(1, len(body)), count)), len(body)]
        reads = [body[a:b] for a, b in zip([0, *cuts], cuts, strict=False)]
        reply = Reply(exchange(reads), endpoint)
        assert (reply.failure, reply.finish_reason) == (None, "tool_calls")
        assert [c.reasoning + c.text + call_text(c) for c in reply.chunks] == ["hm", "é", "f", "{}"]
        assert reply.usage == ReportedUsage(30, 9, 20)
        assert reply.times == [next(cut for cut in cuts if cut >= end) for end in ends[3:7]]
        assert reply.ended == len(body)


@both
def test_a_stream_without_its_last_event_failed(endpoint):
    events = STREAMS[endpoint]
    assert _has_last_event(bytearray(b"".join(events)))
    for kept in range(1, len(events)):
        assert not _has_last_event(bytearray(b"".join(events[:kept])))
        reply = Reply(exchange([*events[:kept], b"data: [DONE]\n\n"]), endpoint)
        assert reply.failure.cause == "closed_early"


@pytest.mark.parametrize(
    ("endpoint", "last"),
    [
        ("messages", event("error", error={"type": "overloaded_error", "message": "Busy"})),
        ("responses", event("error", code="x", message="Busy")),
        ("responses", event("response.failed", response={"error": {"message": "Busy"}})),
    ],
)
def test_an_error_in_a_stream_keeps_its_words(endpoint, last):
    reply = Reply(exchange([*STREAMS[endpoint][:5], last]), endpoint)
    assert (reply.failure.cause, reply.failure.detail) == ("stream_error", "Busy")
    assert reply.usage.output_tokens is None


@both
def test_the_cap_on_tokens_goes_by_the_servers_count(endpoint):
    budget = TokenBudget(1000)
    budget.settle(budget.charge(b"x" * 300, 100), b"x" * 300, exchange(STREAMS[endpoint]))
    assert budget.spent == 39


def test_anthropics_key_goes_unasked_only_to_its_own_host():
    def head(url):
        return Target(url, environment={"ANTHROPIC_API_KEY": "secret"}).post_head

    assert b"x-api-key: secret\r\n" in head("https://api.anthropic.com/v1/messages")
    assert b"anthropic-version: " in head("localhost/v1/messages")
    for url in ("https://example.com/v1/messages", "http://api.anthropic.com/v1/messages"):
        assert b"secret" not in head(url)


def test_both_translations_say_the_same_to_the_server():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, image]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "7"},
    ]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    fields = {"tools": [tool], "tool_choice": tool, "stop": "x", "parallel_tool_calls": False}
    first, second = (
        msgspec.convert(TRANSLATIONS[name](messages, fields), shape).generation(Limits(), {})
        for name, shape in (("responses", ResponseRequest), ("messages", MessagesRequest))
    )
    assert [m.role for m in first.prompts[0].messages] == [m["role"] for m in messages]
    assert (first.tool_choice, first.sampling) == (second.tool_choice, second.sampling)
    assert [m.role for m in second.prompts[0].messages] == [m["role"] for m in messages]
    assert first.tools[0].name == second.tools[0].name == "f"
    assert first.parallel_tool_calls is second.parallel_tool_calls is False


@both
@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": "a", "n": 2}, "'n'"),
        ({"prompt": [{"type": "input_audio"}]}, "'input_audio'"),
        ({"messages": [{"role": "tool", "content": "7"}]}, "'tool_call_id'"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(tmp_path, endpoint, row, named):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row) + "\n")
    options = {"encoding": None, "timed": False, "by_turn": False, "note": print}
    with pytest.raises(InvalidInput, match=f"line 1: .*{named}"):
        list(read_rows(path, endpoint=endpoint, **options))


@pytest.fixture(scope="module")
def simulator():
    with Simulator("--ttft", 0, "--gap", 0, "--tpm", 10**5) as simulator:
        yield simulator


@both
@pytest.mark.parametrize("whole", [False, True])
def test_a_conversation_is_measured(simulator, endpoint, whole, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENRIG_HOME", str(tmp_path))
    options = {"prompt": "a b c", "max_tokens": 5, "turns": 2, "requests": 2, "no_stream": whole}
    (level,) = tokenrig.bench(f"{simulator.url}/v1/{endpoint}", **options).levels
    assert (level.requests.ok, level.finish_reasons) == (2, {"length": 2})
    assert (level.input_tokens, level.output_tokens) == (3 + (3 + 5 + 3), 10)
    assert (level.ttft_ms is None) == whole


@pytest.mark.parametrize("tokens", [1, 2, 3, 12])
def test_openais_sdk_takes_the_simulators_responses(simulator, tokens):
    client = simulator.client()
    client._strict_response_validation = True
    request = {"model": "m", "input": "a b", "max_output_tokens": tokens}
    events = list(client.responses.create(**request, stream=True))
    assert [e.sequence_number for e in events] == list(range(len(events)))
    assert [e.delta for e in events if e.type.endswith(".delta")] == [" the"] * tokens
    for response in (events[-1].response, client.responses.create(**request)):
        assert (response.output_text, response.usage.input_tokens) == (" the" * tokens, 2)
    with pytest.raises(openai.RateLimitError):
        client.responses.create(model="m", input="a", max_output_tokens=10**6)


def test_anthropics_sdk_takes_the_simulators_messages(simulator):
    client = anthropic.Anthropic(
        base_url=simulator.url,
        api_key="none",
        max_retries=0,
        timeout=60,
        _strict_response_validation=True,
    )
    request = {"model": "m", "messages": HI, "system": "d", "max_tokens": 4}
    with client.messages.stream(**request) as stream:
        assert next(iter(stream)).message.usage.input_tokens == 4
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(**request)):
        assert (message.content[0].text, message.stop_reason) == (" the" * 4, "max_tokens")
        assert (message.usage.input_tokens, message.usage.output_tokens) == (4, 4)
    with pytest.raises(anthropic.RateLimitError) as refused:
        client.messages.create(**request | {"max_tokens": 10**6})
    assert refused.value.body["type"] == "error"
    assert refused.value.response.headers["anthropic-ratelimit-tokens-limit"] == "100000"
    assert (
        "max_tokens" in simulator.ask("/v1/messages", {"messages": HI}).json()["error"]["message"]
    )


@both
def test_a_search_sees_a_request_as_waiting_until_its_first_token(endpoint):
    def silent(events):
        body = b"".join(events)
        reading = SimpleNamespace(received_bytes=len(body), received=lambda a, b=None: body[a:b])
        return pending({0: (0, reading)})[0].silent

    assert silent(STREAMS[endpoint][:3])
    assert not silent(STREAMS[endpoint][:4])


@both
def test_the_console_shows_the_conversation_that_was_sent(endpoint):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    said = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": ["Look", image]}]
    assert request_detail.messages(json.dumps(TRANSLATIONS[endpoint](said, {}))) == [
        request_detail.Message("system", "Be brief", []),
        request_detail.Message("user", "Look", [image["image_url"]["url"]]),
    ]
