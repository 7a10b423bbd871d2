import asyncio
import inspect
import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from openai.types.chat import ChatCompletionMessage

import tokenrig
from tests.client.rig import GREEDY, completion, echo
from tests.support.scripted_server import refuse
from tests.support.server import wait_until
from tokenrig import TokenrigError
from tokenrig.client.requests import ChatOptions
from tokenrig.protocol.chat import ChatRequest
from tokenrig.runtime.models_file import AddedFile, AddedModel

TOOL = {"type": "function", "function": {"name": "add"}}


def children():
    return set(psutil.Process().children())


def test_a_reply_is_the_same_both_ways_and_the_same_as_its_stream(client, in_process):
    options = GREEDY | {"logprobs": True, "top_logprobs": 2}
    reply = client.chat("small", "ab", **options)
    events = list(client.stream("tiny", [{"role": "user", "content": "ab"}], **options))

    assert reply.text == in_process.chat("tiny", "ab", **GREEDY).text != ""
    assert reply.text == "".join(e.text for e in events if isinstance(e, tokenrig.Text))
    chosen = [e.chosen for e in events if isinstance(e, tokenrig.Logprobs)]
    assert [entry.bytes for entry in reply.logprobs] == [list(token.piece) for token in chosen]
    assert reply.cumulative_logprob == pytest.approx(sum(t.logprob for t in chosen), abs=0.05)
    assert [type(event) for event in events[-2:]] == [tokenrig.Finish, tokenrig.Usage]
    assert (reply.finish_reason, reply.reasoning, reply.tool_calls) == ("length", "", [])
    assert reply.usage.output_tokens == events[-1].output_tokens == 6


def test_logprobs_are_dicts_with_attributes_that_json_and_pickle_take(client):
    reply = client.chat("tiny", "ab", **GREEDY, logprobs=True, top_logprobs=2)
    entry = reply.logprobs[0]
    assert list(entry) == ["token", "logprob", "bytes", "top_logprobs"]
    assert entry.logprob == entry["logprob"] == entry.top_logprobs[0].logprob < 0
    assert json.loads(json.dumps(reply.logprobs)) == reply.logprobs
    assert json.loads(json.dumps(reply.to_dict()))["choices"][0]["logprobs"] == reply.logprobs
    assert pickle.loads(pickle.dumps(reply)) == reply
    plain = client.chat("tiny", "ab", **GREEDY)
    assert (plain.logprobs, plain.cumulative_logprob) == (None, None)


def test_several_choices(client):
    reply = client.chat("tiny", "ab", n=3, seed=1, max_tokens=8, ignore_eos=True, logprobs=True)
    assert len({choice.cumulative_logprob for choice in reply.choices}) == 3
    assert (reply.text, reply.usage.output_tokens) == (reply.choices[0].text, 24)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ({"temprature": 0}, 400, "Did you mean 'temperature'?"),
        ({"guided_regex": "a"}, 400, "extra={'guided_regex'"),
        ({"stream": True}, 400, "Call stream()"),
        ({"temperature": 3}, 400, "Invalid 'temperature'"),
        ({"temperature": math.nan}, 400, "Invalid 'temperature'"),
        ({"stop": object()}, 400, "Invalid 'stop'"),
        ({"n": 129}, 400, "the limit is 128"),
        ({"extra": {"seed": 1}}, 400, "Take it out of 'extra'"),
        ({"extra": {"audio": {}}}, 400, "'audio' is not supported"),
        ({"verbosity": "low"}, 400, "no such switch"),
        ({"messages": []}, 400, "Invalid 'messages'"),
        ({"messages": "\ud800"}, 400, "lone surrogate"),
        ({"messages": [{"role": "usr", "content": ""}]}, 400, "messages[0].role"),
        ({"messages": "x" * 3000}, 400, "maximum context length"),
        ({"model": "encoder"}, 400, "is an embedding model"),
        ({"model": None}, 400, "must be a name"),
    ],
)
def test_both_ways_refuse_alike(client, arguments, status, words):
    with pytest.raises(TokenrigError) as caught:
        client.chat(**{"model": "tiny", "messages": "ab"} | arguments)
    assert caught.value.status == status
    assert words in str(caught.value)


def test_an_unknown_model_is_not_found_and_not_listed(client):
    for call in (client.unload, client.load, lambda name: client.chat(name, "ab")):
        with pytest.raises(TokenrigError) as caught:
            call("./unknown.gguf")
        assert (caught.value.status, caught.value.code) == (404, "model_not_found")
    assert [model.id for model in client.models()] == ["tiny", "encoder", "broken"]


def test_every_field_of_a_chat_request_is_a_typed_option():
    fields = set(ChatRequest.__struct_fields__) - {"model", "messages", "stream", "stream_options"}
    assert set(ChatOptions.__annotations__) == fields - {"functions", "function_call"} | {"extra"}


def test_help_shows_each_call_as_it_is_used():
    assert list(inspect.signature(tokenrig.chat).parameters) == ["model", "messages", "options"]
    assert inspect.signature(tokenrig.Client().chat).return_annotation is tokenrig.Reply
    assert inspect.iscoroutinefunction(tokenrig.AsyncClient.embed)
    assert pickle.loads(pickle.dumps(tokenrig.embed)) is tokenrig.embed


def test_embeddings_are_float32_rows_in_order_however_many(client):
    texts = ["a", "ab a", "b"]
    few, many = client.embed("encoder", texts), client.embed("encoder", iter(texts * 700))
    assert (few.dtype, many.shape, many.flags.writeable) == (np.float32, (2100, 32), True)
    assert not np.allclose(few[0], few[1], atol=0.02)
    np.testing.assert_allclose(many, np.tile(few, (700, 1)), atol=0.01)
    np.testing.assert_allclose(client.embed("encoder", "b"), few[2], atol=0.01)
    assert len(client.embed("encoder", [])) == 0
    with pytest.raises(TokenrigError, match="Input 2050 is empty"):
        client.embed("encoder", ["a"] * 2050 + [""])


def test_load_and_unload(client):
    def tiny():
        return next(model for model in client.models() if model.id == "tiny")

    client.unload("small")
    client.unload("tiny")
    assert (tiny().loaded, tiny().aliases) == (False, ("small",))
    client.load("tiny")
    assert (tiny().loaded, tiny().context) == (True, 2048)


def test_a_name_loads_once_for_all_threads_and_again_with_other_settings(tiny):
    before = children()
    with tokenrig.Client() as client, ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda _: client.chat(tiny, "ab", max_tokens=1), range(8)))
        (first,) = children() - before
        client.load(tiny, context=64, threads=1)
        (second,) = children() - before
        client.load(tiny, context=64, threads=1)
        assert children() - before == {second} != {first}
        assert [(model.id, model.context) for model in client.models()] == [(tiny, 64)]
        with pytest.raises(TokenrigError, match="Did you mean 'threads'"):
            client.load(tiny, treads=1)
    assert [reply.usage.output_tokens for reply in replies] == [1] * 8
    assert children() == before
    with pytest.raises(TokenrigError, match="closed"):
        client.chat(tiny, "ab")


def test_a_name_keeps_its_source_and_a_failed_load_keeps_its_settings(remote):
    remote.script, settings = echo, {"engine": "openai", "base_url": remote.url}
    with tokenrig.Client() as client:
        client.load("m", source="theirs", **settings)
        client.load("m", retries=0, **settings)
        for wrong in ({"api_key_env": "UNSET_API_KEY"}, {"fallback": ["absent"]}):
            with pytest.raises(TokenrigError, match=r"UNSET_API_KEY|absent"):
                client.load("m", **settings | wrong)
        assert client.chat("m", "a").text == "a"
    assert remote.requests[0].body["model"] == "theirs"


def test_an_imported_name_is_known_and_a_dropped_client_ends_its_models(tiny, home):
    with AddedFile(home).editing() as added:
        added["mine"] = AddedModel("imported", tiny)
    before, client = children(), tokenrig.Client()
    assert [model.id for model in client.models()] == ["mine"]
    events = client.stream("mine", "ab", max_tokens=1)
    del client
    assert list(events)[-1].output_tokens == 1
    del events
    wait_until(lambda: children() == before, timeout=20)


def test_both_clients_work_in_a_running_loop_and_in_the_next(to_remote, remote, scripted):
    remote.script, client = echo, tokenrig.AsyncClient(**to_remote)

    async def cell(word):
        replies = await asyncio.gather(*(client.chat("m", word + end) for end in "12"))
        return [reply.text for reply in (*replies, scripted.chat("m", word))]

    assert [asyncio.run(cell(word)) for word in "ab"] == [["a1", "a2", "a"], ["b1", "b2", "b"]]
    asyncio.run(client.close())


def test_tool_calls_reasoning_and_a_providers_fields(scripted, remote):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    remote.script = lambda _: completion(None, tool_calls=[call], reasoning_content="hm")
    reply = scripted.chat("m", "a", tools=[TOOL], extra={"route": "x"}, seed=np.int64(3))
    theirs = ChatCompletionMessage(role="assistant", content="b")
    scripted.chat("m", [theirs, reply.message])

    first, second = (request.body for request in remote.requests)
    assert (first["tools"], first["route"], first["seed"]) == ([TOOL], "x", 3)
    assert (reply.reasoning, reply.tool_calls[0].name) == ("hm", "add")
    assert (second["messages"][0]["content"], second["messages"][1]["tool_calls"]) == ("b", [call])
    assert second["messages"][1]["reasoning_content"] == "hm"


def test_a_local_model_is_held_to_a_call_and_then_to_a_format(client):
    schema = {"type": "object", "const": {"a": 1}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    options = {"max_tokens": 150, "seed": 1}
    history = [{"role": "user", "content": "a"}]
    reply = client.chat(
        "tiny", history, tools=[tool], tool_choice="required", parallel_tool_calls=False, **options
    )
    (call,) = reply.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("f", {"a": 1})
    history += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "b"}]
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    answer = client.chat("tiny", history, response_format=wanted, **options)
    assert json.loads(answer.text) == {"a": 1}


def test_logprobs_that_a_remote_leaves_out_have_no_sum(scripted, remote):
    remote.script = echo
    assert scripted.chat("m", "a", logprobs=True).cumulative_logprob is None


def test_a_local_model_says_once_that_it_has_no_use_for_extra(in_process, caplog):
    for _ in range(2):
        in_process.chat("tiny", "ab", max_tokens=1, extra={"route": "x", "user": "me"})
    (message,) = caplog.messages
    assert "'route' in 'extra' has no effect" in message


def test_a_key_is_sent_only_when_given_and_is_never_shown(remote, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other-1")
    remote.script = lambda request: refuse(401, f"Bad: {request.headers['authorization']}")
    for key in (None, "sk-secret-1"):
        with tokenrig.Client(url=remote.url, api_key=key) as client:
            with pytest.raises(TokenrigError, match="Bad: ") as caught:
                client.chat("m", "a")
            assert "sk-" not in str(caught.value)
    assert [r.headers["authorization"] for r in remote.requests] == [None, "Bearer sk-secret-1"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"api_key": "k"}, "Add url"),
        ({"url": "127.0.0.1:1", "config": {}}, "Drop config"),
        ({"url": "127.0.0.1:1", "timeout": "soon"}, "not a time"),
        ({"config": "http://127.0.0.1:1"}, "url="),
        ({"config": {"models": {"m": {"source": "m", "slot": 1}}}}, "'models.m.slot'"),
        ({"config": "absent.toml"}, "Cannot read absent.toml"),
        ({"base_url": "127.0.0.1:1"}, "There is no option 'base_url'"),
    ],
)
def test_a_client_with_wrong_arguments_is_refused_at_once(arguments, words):
    with pytest.raises(TokenrigError, match=words):
        tokenrig.Client(**arguments)
