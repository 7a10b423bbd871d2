"""A real server in front of a remote, driven by OpenAI's SDK."""

import json

import anthropic
import openai
import pytest

from tests.support.scripted_server import (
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
from tests.support.server import Server, wait_until
from tests.support.smol import SMOL

OURS, THEIRS = "our-key-0123456789", "their-key-9876543210"
HI = [{"role": "user", "content": "Hi"}]
# Each is for one test, which teaches it something.
LEARNERS = ("named", "nameless", "in-stream", "capped", "effortless")


@pytest.fixture(scope="module")
def scripted():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def remote(scripted):
    scripted.script, scripted.hanging = answer, 0
    scripted.requests.clear()
    return scripted


@pytest.fixture(scope="module")
def gateway(scripted, server):
    def model(name, engine="openai", source="theirs", url=scripted.url, **more):
        fields = {"engine": engine, "source": source, "base_url": url, "retries": 0, **more}
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in fields.items())
        return f"[models.{name}]\n{''.join(lines)}"

    config = (
        model("m", api_key_env="THEIR_KEY")
        + "".join(map(model, ("learner", *LEARNERS)))
        + model("taught", tool_format="hermes")
        + model("deployed", "azure", api_version="2024-10-21", api_key_env="THEIR_KEY")
        + model("real", source=SMOL, url=server.url)
    )
    keys = {"TOKENRIG_API_KEY": OURS, "THEIR_KEY": THEIRS, "OPENAI_API_KEY": "not-for-them"}
    with Server(config=config, no_proxy="127.0.0.1", **keys) as running:
        yield running


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.client(OURS) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def claude(gateway):
    with gateway.anthropic(OURS) as sdk:
        yield sdk.messages


def chat(client, model="m", **options):
    return client.chat.completions.create(**{"model": model, "messages": HI, **options})


def send(gateway, path="/v1/chat/completions", **fields):
    body = {"model": "m", "messages": HI, **fields}
    return gateway.send(path, body, {"authorization": f"Bearer {OURS}"})


def test_only_what_was_asked_is_sent_and_with_the_remotes_key(client, remote):
    trace = {"x-request-id": "r-1", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    reply = chat(client, extra_headers={**trace, "cookie": "a=b", "api-key": OURS})
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("a b c", 10)
    (sent,) = remote.requests
    assert sent.body == {"model": "theirs", "messages": HI}
    assert sent.headers["authorization"] == f"Bearer {THEIRS}"
    assert {name: sent.headers[name] for name in trace} == trace
    assert OURS not in str(sent.headers)
    assert "cookie" not in sent.headers


def test_a_rich_request_arrives_as_it_was_sent(client, remote):
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a", "detail": "low"}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    tool = {"name": "f", "description": "é", "parameters": {"type": "object"}, "strict": True}
    fields = {
        "messages": [
            {"role": "developer", "content": "Be brief", "name": "n"},
            {"role": "user", "content": [{"type": "text", "text": "Look"}, image]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "", "tool_call_id": "c"},
        ],
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "parallel_tool_calls": False,
        "response_format": {"type": "json_object"},
        "temperature": 0,
        "max_tokens": 9,
        "seed": 0,
        "stop": ["x"],
        "logit_bias": {"5": -100},
        "logprobs": True,
        "top_logprobs": 2,
        "reasoning_effort": "low",
        "verbosity": "low",
        "top_k": 3,
        "ignore_eos": True,
        "chat_template_kwargs": {"a": 1},
        "user": "u",
        "store": False,
        "their_own": [1],
    }
    chat(client, extra_body={**fields, "engine": "x"})
    assert remote.requests[0].body == {"model": "theirs", **fields}


def test_a_providers_own_keys_in_messages_and_tools_arrive_too(client, remote):
    cached = {"cache_control": {"type": "ephemeral"}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    fields = {
        "messages": [
            *HI,
            {"role": "assistant", "content": None, "tool_calls": [call, call | {"signed": "s"}]},
            {"role": "assistant", "content": "So", "prefix": True, **cached},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "response": {}}, **cached}],
    }
    chat(client, extra_body=fields)
    assert remote.requests[0].body == {"model": "theirs", **fields}


def test_the_sdk_assembles_streamed_calls(client, remote):
    pieces = [
        {"id": "a", "function": {"name": "f", "arguments": '{"x"'}},
        {"function": {"arguments": ": 1}"}},
        {"id": "b", "function": {"name": "g"}},
    ]
    steps = [delta(tool_calls=[piece]) for piece in pieces]
    remote.script = lambda _: stream(
        delta(reasoning="hm"), *steps, delta(finish="tool_calls"), DONE
    )
    with client.chat.completions.stream(model="m", messages=HI) as streaming:
        (choice,) = streaming.get_final_completion().choices
    calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls]
    assert calls == [("a", "f", '{"x": 1}'), ("b", "g", "{}")]
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "hm")


def test_the_sdk_assembles_choices_that_begin_out_of_order(client, remote):
    order = (1, 3, 0, 2, 0)
    steps = [event({"choices": [{"index": i, "delta": {"content": str(i)}}]}) for i in order]
    remote.script = lambda _: stream(*steps, DONE)
    with client.chat.completions.stream(model="m", messages=HI, n=4) as streaming:
        messages = [choice.message for choice in streaming.get_final_completion().choices]
    assert [message.content for message in messages] == ["00", "1", "2", "3"]
    assert {message.role for message in messages} == {"assistant"}


def test_a_whole_reply_can_answer_a_stream(client, remote):
    choice = {"message": {"content": None, "refusal": "No."}, "finish_reason": "content_filter"}
    remote.script = lambda _: whole(200, {"choices": [choice]})
    first, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert first.choices[0].delta.refusal == "No."
    assert (last.choices[0].finish_reason, last.usage) == ("content_filter", None)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("status", [400, 401, 404, 429, 503])
def test_an_error_keeps_its_status_and_meaning(client, gateway, remote, status, streamed):
    error = {"message": f"Not with {THEIRS}.", "type": "their_type", "code": "c", "param": "p"}
    remote.script = lambda _: whole(status, {"error": error}, retry_after_ms=2500)
    with pytest.raises(openai.APIStatusError) as failure:
        chat(client, stream=streamed)
    got = failure.value
    assert (got.status_code, got.type, got.code, got.param) == (status, "their_type", "c", "p")
    assert got.response.headers["retry-after-ms"] == "2500"
    assert got.body["message"].startswith("Not with ****")
    assert ("api_key_env" in got.message) == (status == 401)
    assert THEIRS not in got.response.text + gateway.log


def test_an_error_inside_a_stream_reaches_the_sdk_after_the_text(client, remote):
    remote.script = lambda _: stream(delta("a"), event({"error": {"message": "x"}}), DONE)
    chunks = iter(chat(client, stream=True))
    assert next(chunks).choices[0].delta.content == "a"
    with pytest.raises(openai.APIError, match=r"^x$"):
        next(chunks)


@pytest.mark.parametrize(
    ("before", "fields"),
    [
        ([], {}),
        ([], {"stream": True}),
        (stream()[:-1], {"stream": True}),
        (stream(delta("a"))[:-1], {"stream": True}),
        ([], {"path": "/v1/embeddings", "input": "a"}),
    ],
)
def test_a_client_that_leaves_ends_the_remotes_request(gateway, remote, before, fields):
    ended = []

    def script(request):
        try:
            yield from (*before, HANG)
        finally:
            # The script is dropped when the remote sees its connection close.
            ended.append(request)

    remote.script = script
    connection = send(gateway, **fields)
    wait_until(lambda: remote.hanging)
    assert not ended
    connection.close()
    assert wait_until(lambda: ended, 20) == remote.requests


def test_a_deployment_gets_its_url_its_header_and_the_clients_limit(client, remote):
    chat(client, "deployed", max_completion_tokens=5)
    (sent,) = remote.requests
    assert sent.path == "/openai/deployments/theirs/chat/completions?api-version=2024-10-21"
    assert (sent.headers["api-key"], sent.headers["authorization"]) == (THEIRS, None)
    assert (sent.body["max_completion_tokens"], sent.body.get("max_tokens")) == (5, None)


def test_a_remotes_spelling_is_learnt_once(client, remote):
    def strict(request):
        if "stream_options" in request.body:
            return whole(422, {"detail": [{"loc": ["body", "stream_options"], "msg": "Extra"}]})
        if "max_tokens" in request.body:
            return refuse(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
        return stream(delta("a", "stop"), DONE)

    remote.script = strict
    for _ in range(2):
        first, _ = chat(client, "learner", max_tokens=5, stream=True)
        assert first.choices[0].delta.content == "a"
    limits = [sent.body.get("max_completion_tokens") for sent in remote.requests]
    assert limits == [None, None, 5, 5]
    assert "authorization" not in remote.requests[0].headers


REFUSALS = {
    "named": lambda field: refuse(400, f"property '{field}' is unsupported"),
    "nameless": lambda _: whole(422, b"Unprocessable", "text/plain"),
    "in-stream": lambda _: stream(event({"error": {"message": "No.", "code": 400}}), DONE),
}


@pytest.mark.parametrize("model", REFUSALS)
def test_what_a_translation_adds_is_taken_back_if_it_is_refused(client, remote, model):
    def strict(request):
        ours = ("reasoning_content", "prompt_cache_key", "developer")
        found = [field for field in ours if field in json.dumps(request.body)]
        if found:
            return REFUSALS[model](found[0])
        return stream(delta("a b c", "stop"), usage(7, 3), DONE)

    remote.script = strict
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    past = [*HI, thought, {"role": "assistant", "content": "So."}, *HI]
    items = [{"role": "developer", "content": "Be brief."}, *past]
    for _ in range(2 if model == "named" else 7):
        remote.requests.clear()
        with client.responses.stream(model=model, input=items, prompt_cache_key="k") as streaming:
            response = streaming.get_final_response()
        assert (response.output_text, response.usage.total_tokens) == ("a b c", 10)
    (sent,) = remote.requests
    assert sent.body["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_limit_above_the_remotes_cap_is_cut(claude, gateway, remote):
    said = "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]"
    remote.script = lambda r: refuse(400, said) if r.body["max_tokens"] > 8192 else answer()
    for limit in (32000, 32000, 5):
        with claude.stream(model="capped", messages=HI, max_tokens=limit) as streaming:
            assert streaming.get_final_text() == "a b c"
    assert [sent.body["max_tokens"] for sent in remote.requests] == [32000, 8192] * 2 + [5]
    assert gateway.log.count("the limit on tokens is cut to 8192") == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_response_does_not_claim_an_effort_that_the_remote_refused(client, remote, streamed):
    remote.script = lambda r: (
        refuse(400, "No such reasoning_effort.")
        if r.body.get("reasoning_effort") == "minimal"
        else answer()
    )
    for asked, told in (("minimal", None), ("minimal", None), ("low", "low")):
        reply = client.responses.create(
            model="m", input="Hi", reasoning={"effort": asked}, stream=streamed
        )
        assert (list(reply)[-1].response if streamed else reply).reasoning.effort == told


def test_tools_get_no_effort_where_they_need_that(client, claude, remote):
    said = "To use function tools, use /v1/responses or set reasoning_effort to 'none'."

    def strict(request):
        fine = "tools" not in request.body or request.body.get("reasoning_effort") == "none"
        return answer() if fine else refuse(400, said)

    remote.script = strict
    asked = {"messages": HI, "max_tokens": 9, "thinking": {"type": "adaptive"}}
    assert claude.create(model="effortless", tools=MESSAGES_TOOLS, **asked).content
    claude.create(model="effortless", **asked)
    assert remote.requests[-1].body["reasoning_effort"] == "high"
    with pytest.raises(openai.BadRequestError, match="To use function tools"):
        chat(client, "effortless", tools=CHAT_TOOLS, reasoning_effort="high")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_prompt_that_is_too_long_is_refused_in_the_words_of_each_api(
    client, claude, remote, streamed
):
    said = "This model's maximum context length is 512 tokens. However, you requested 900 tokens"
    remote.script = lambda _: refuse(400, said)
    with pytest.raises(openai.BadRequestError) as failure:
        chat(client, stream=streamed)
    assert (failure.value.code, failure.value.body["message"]) == ("context_length_exceeded", said)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.create(model="m", messages=HI, max_tokens=9, stream=streamed)
    assert len(remote.requests) == 2


MESSAGES_TOOLS = [{"name": "f", "input_schema": {"type": "object"}}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CITATION = {"url": "https://example.test", "title": "T", "start_index": 0, "end_index": 1}
OF_MESSAGE = {
    "annotations": [{"type": "url_citation", "url_citation": CITATION}],
    "images": [{"type": "image_url", "image_url": {"url": "data:,"}}],
}
OF_REPLY = {"citations": ["https://example.test"], "system_fingerprint": "fp"}
THEIR_HEADERS = {"x_ratelimit_remaining_tokens": 7, "x_request_id": "theirs", "x_internal": "a"}


def rich(request):
    pieces = [
        event({"choices": [{"delta": {"content": "a"}}], **OF_REPLY}),
        delta(**OF_MESSAGE),
        event({"choices": [{"finish_reason": "stop", "native_finish_reason": "END"}], **OF_REPLY}),
        usage(7, 3, cost=0.25, prompt_tokens_details={"cached_tokens": 1, "audio_tokens": 2}),
        event({"debug": {"authorization": f"Bearer {THEIRS}"}}),
    ]
    return whole(200, b"".join([*pieces, DONE]), "text/event-stream", **THEIR_HEADERS)


def check_headers(headers):
    assert (headers["x-ratelimit-remaining-tokens"], headers.get("x-internal")) == ("7", None)
    assert (headers["x-upstream-request-id"], headers["x-request-id"][:4]) == ("theirs", "req_")


@pytest.mark.parametrize("model", ["m", "taught"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_chat_gets_the_remotes_own_fields_and_headers(client, remote, model, streamed):
    remote.script = rich
    options = {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
    raw = client.chat.completions.with_raw_response.create(model=model, messages=HI, **options)
    check_headers(raw.headers)
    chunks = [chunk.to_dict() for chunk in (raw.parse() if streamed else [raw.parse()] * 2)]
    (choice,), last = chunks[-2]["choices"], chunks[-1]
    assert choice["delta" if streamed else "message"].items() >= OF_MESSAGE.items()
    assert (choice["native_finish_reason"], last.items() >= OF_REPLY.items()) == ("END", True)
    assert last["usage"]["cost"] == 0.25
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 1, "audio_tokens": 2}
    assert model != "m" or THEIRS not in last["debug"]["authorization"]


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_and_messages_get_them_too(client, claude, remote, streamed):
    remote.script = rich
    raw = client.responses.with_raw_response.create(model="m", input="Hi", stream=streamed)
    check_headers(raw.headers)
    response = list(raw.parse())[-1].response if streamed else raw.parse()
    (cited,) = response.output[0].content[0].annotations
    assert cited.to_dict() == {"type": "url_citation", **CITATION}
    raw = claude.with_raw_response.create(model="m", messages=HI, max_tokens=9, stream=streamed)
    check_headers(raw.headers)
    end = list(raw.parse())[-2] if streamed else raw.parse()
    for reply in (response, end.delta if streamed else end):
        assert (reply.citations, reply.images) == (OF_REPLY["citations"], OF_MESSAGE["images"])
    assert response.usage.cost == end.usage.cost == 0.25


def test_embeddings_have_the_remotes_headers_too(client, remote):
    remote.script = lambda _: whole(200, {"data": [{"embedding": [1]}]}, **THEIR_HEADERS)
    check_headers(client.embeddings.with_raw_response.create(model="m", input="a").headers)


def test_an_error_has_the_remotes_headers_too(client, remote):
    remote.script = lambda _: refuse(429, **THEIR_HEADERS)
    with pytest.raises(openai.RateLimitError) as failure:
        chat(client)
    check_headers(failure.value.response.headers)


GOOGLES = {"extra_content": {"google": {"thought_signature": "c2ln+/=="}}}
THOUGHT = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
SEALED = {"type": "reasoning.encrypted", "data": "c2VhbA==", "id": "c", "index": 1}
SIGNED = THOUGHT | {"text": "Let me see.", "signature": "c2ln"}
SIGNING = [
    delta(reasoning="Let me", reasoning_details=[THOUGHT | {"text": "Let me"}]),
    delta(reasoning=" see.", reasoning_details=[THOUGHT | {"text": " see."}]),
    delta(reasoning_details=[THOUGHT | {"signature": "c2ln"}]),
]
CALLING = delta(tool_calls=[CALL | {"index": 0}])
# What the remote streams, and what it wants back in the message and in the call.
SIGNATURES = {
    "with the call": ([delta(tool_calls=[CALL | GOOGLES])], {}, GOOGLES),
    "after the call": ([CALLING, delta(tool_calls=[{"index": 0, **GOOGLES}])], {}, GOOGLES),
    "in pieces": ([*SIGNING, delta("So."), CALLING], {"reasoning_details": [SIGNED]}, {}),
    "before and after": (
        [*SIGNING, CALLING, delta(reasoning_details=[SEALED])],
        {"reasoning_details": [SIGNED, SEALED]},
        {},
    ),
}


def chat_loop(client, claude, streamed):
    asked = {"model": "m", "messages": list(HI)}
    if streamed:
        with client.chat.completions.stream(**asked) as streaming:
            (choice,) = streaming.get_final_completion().choices
    else:
        (choice,) = chat(client).choices
    assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "1"}
    chat(client, messages=[*HI, choice.message, result])


def responses_loop(client, claude, streamed):
    if streamed:
        with client.responses.stream(model="m", input=HI) as streaming:
            output = [e.item for e in streaming if e.type == "response.output_item.done"]
    else:
        output = client.responses.create(model="m", input=HI).output
    (call,) = (item for item in output if item.type == "function_call")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "1"}
    client.responses.create(model="m", input=[*HI, *output, result])


def messages_loop(client, claude, streamed):
    asked = {"model": "m", "max_tokens": 9, "tools": MESSAGES_TOOLS}
    if streamed:
        with claude.stream(messages=HI, **asked) as streaming:
            said = streaming.get_final_message()
    else:
        said = claude.create(messages=HI, **asked)
    (call,) = (block for block in said.content if block.type == "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "1"}
    turns = [{"role": "assistant", "content": said.content}, {"role": "user", "content": [result]}]
    claude.create(messages=[*HI, *turns], **asked)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop])
@pytest.mark.parametrize("when", SIGNATURES)
def test_signatures_go_back_on_the_next_turn(client, claude, remote, when, loop, streamed):
    steps, of_message, of_call = SIGNATURES[when]
    remote.script = lambda r: answer() if r.number else stream(*steps, delta(finish="stop"), DONE)
    loop(client, claude, streamed)
    _, said, result = remote.requests[1].body["messages"]
    assert said.items() >= of_message.items()
    assert said["tool_calls"][0].items() >= (CALL | of_call).items()
    assert result == {"role": "tool", "content": "1", "tool_call_id": "c"}


@pytest.mark.parametrize(("data", "status"), [("tokenrig1.e30", 400), ("from Anthropic", 200)])
def test_a_damaged_signature_is_named_and_a_foreign_one_ignored(gateway, remote, data, status):
    said = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": data}]}
    body = {"model": "m", "messages": [*HI, said, *HI]}
    got = gateway.ask("/v1/messages", body, {"x-api-key": OURS})
    assert got.status == status
    assert (b"messages[1].content[0].data" in got.body) == (status == 400)


def test_usage_keeps_its_details(client, remote):
    details = {"completion_tokens_details": {"reasoning_tokens": 500}}
    remote.script = lambda _: stream(delta("a", "stop"), usage(7, 501, **details), DONE)
    *_, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert last.usage.completion_tokens_details.reasoning_tokens == 500
    assert last.usage.prompt_tokens_details is None


def test_embeddings(client, remote):
    data = [{"index": 1, "embedding": [3, 4]}, {"index": 0, "embedding": [1, 0.5]}]
    remote.script = lambda _: whole(200, {"data": data, "usage": {"prompt_tokens": 3}})
    reply = client.embeddings.create(model="m", input=[[1, 2], [3]], dimensions=2, user="u")
    assert [item.embedding for item in reply.data] == [[1, 0.5], [3, 4]]
    assert reply.usage.prompt_tokens == 3
    fields = {"input": [[1, 2], [3]], "encoding_format": "base64", "dimensions": 2, "user": "u"}
    assert remote.requests[0].body == {"model": "theirs", **fields}


def test_a_remote_cannot_tokenize(gateway):
    body = {"model": "m", "prompt": "a"}
    refusal = gateway.ask("/tokenize", body, {"authorization": f"Bearer {OURS}"})
    assert refusal.status == 400
    assert "can't tokenize" in refusal.error["message"]


def rounded(value):
    """A prompt that is found in the cache the second time rounds differently."""
    if isinstance(value, dict):
        return {key: rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    return pytest.approx(value, abs=0.5) if isinstance(value, float) else value


COUNTING = "1, 2, 3, 4, 5,"


def test_a_real_models_text_completions_come_through_unchanged(client, server):
    options = {"prompt": [COUNTING, "a, b, c, d,"], "temperature": 0, "max_tokens": 6}
    options |= {"logprobs": 1, "n": 2, "stop": "7"}
    direct = server.client().completions.create(model=SMOL, **options).to_dict()
    through = client.completions.create(model="real", **options).to_dict()
    assert direct["choices"][0]["stop_reason"] == "7"
    assert through["choices"] == rounded(direct["choices"])
    assert through["usage"]["total_tokens"] == direct["usage"]["total_tokens"]
    assert through["timings"].keys() == direct["timings"].keys()


def test_a_real_models_stream_comes_through_unchanged(client, server):
    def chunks(sdk, model):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"temperature": 0, "max_tokens": 5, "logprobs": True, "top_logprobs": 1}
        return [c.to_dict() for c in chat(sdk, model, messages=messages, stream=True, **options)]

    direct, through = chunks(server.client(), SMOL), chunks(client, "real")
    assert [c["choices"] for c in through] == rounded([c["choices"] for c in direct])
    assert through[-1]["timings"]["decode_ms"] > 0


def test_a_real_servers_refusal_comes_through_unchanged(client, server):
    errors = []
    for sdk, model in ((server.client(), SMOL), (client, "real")):
        with pytest.raises(openai.BadRequestError) as failure:
            sdk.completions.create(model=model, prompt=[5] * 3000)
        errors.append(failure.value.body)
    assert errors[0]["code"] == "context_length_exceeded"
    assert errors[0] == errors[1]
