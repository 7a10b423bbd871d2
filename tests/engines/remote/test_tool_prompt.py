"""A real server with a tool_format, before a plain endpoint, driven by OpenAI's SDK."""

import contextlib
import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import tokenrig
from tests.engines.remote.examples import EXAMPLES, OSLO, call
from tests.support.scripted_server import (
    CLOSE,
    DONE,
    HANG,
    ScriptedServer,
    delta,
    event,
    stream,
    usage,
    whole,
)
from tests.support.server import Server, run_tokenrig, wait_until
from tests.support.terminal import Terminal
from tokenrig.chat_format.tool_formats import VERSIONS

HI = [{"role": "user", "content": "Hi"}]
PROPERTIES = {"city": {"type": "string"}, "n": {"type": "integer"}, "s": {"type": "string"}}
FUNCTIONS = [{"name": n, "parameters": {"type": "object", "properties": PROPERTIES}} for n in "abf"]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
COUNTS = {"prompt_tokens": 7, "completion_tokens": 3}

both_ways = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module")
def scripted():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def remote(scripted):
    scripted.hanging = 0
    scripted.requests.clear()
    return scripted


@pytest.fixture(scope="module")
def gateway(scripted):
    def model(name, more):
        place = f'engine = "openai"\nsource = "m"\nbase_url = "{scripted.url}"\nretries = 0'
        return f"[models.{name}]\n{place}\n{more}\n"

    config = "".join(model(name, f'tool_format = "{name}"') for name in VERSIONS)
    config += model("thinker", 'tool_format = "hermes"\nreasoning_opened = true')
    config += model("moon", 'tool_format = "kimi"\nreasoning_opened = true')
    with Server(config=config + model("native", ""), no_proxy="127.0.0.1") as running:
        yield running


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.client() as sdk:
        yield sdk


def logprob(token):
    return {"token": token, "logprob": -1.0, "bytes": list(token.encode()), "top_logprobs": []}


def says(*pieces, finish="stop", **fields):
    """`fields` are those that the remote has split out itself."""

    def script(request):
        def scored(tokens):
            wanted = request.body.get("logprobs")
            return {"content": list(map(logprob, tokens))} if wanted else None

        if not request.body.get("stream"):
            message = {"content": "".join(pieces), **fields}
            choice = {"message": message, "finish_reason": finish, "logprobs": scored(pieces)}
            return whole(200, {"choices": [choice], "usage": COUNTS})
        choices = ({"delta": {"content": p}, "logprobs": scored([p])} for p in pieces)
        texts = [event({"choices": [choice]}) for choice in choices]
        return stream(delta(**fields), *texts, delta(finish=finish), usage(7, 3), DONE)

    return script


def chunks_of(client, model="hermes", **options):
    return client.chat.completions.create(model=model, messages=HI, stream=True, **options)


def ask(client, streamed, model="hermes", messages=HI, **options):
    """The reply, which must fit the SDK's types. A stream is gathered by the SDK's own helper."""
    options |= {"model": model, "messages": messages}
    if not streamed:
        text = client.chat.completions.with_raw_response.create(**options).text
        return ChatCompletion.model_validate_json(text, strict=True)
    with client.chat.completions.stream(stream_options={"include_usage": True}, **options) as s:
        for item in s:
            if item.type == "chunk":
                ChatCompletionChunk.model_validate(item.chunk.to_dict(), strict=True)
        return s.current_completion_snapshot


def calls_in(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def outcome(reply):
    (choice,) = reply.choices
    return choice.message.content or "", calls_in(choice), choice.finish_reason


@pytest.mark.parametrize(("model", "text"), EXAMPLES, ids=[name for name, _ in EXAMPLES])
def test_every_format_is_read_streamed_or_not_and_offered_or_not(client, remote, model, text):
    remote.script = says(*(text[i : i + 7] for i in range(0, len(text), 7)))
    for streamed, tools in [(False, TOOLS), (True, TOOLS), (False, [])]:
        reply = ask(client, streamed, model, tools=tools)
        content, ((name, arguments),), reason = outcome(reply)
        assert (content, name, reason) == ("", "f", "tool_calls")
        assert json.loads(arguments) == json.loads(OSLO)
        thought = getattr(reply.choices[0].message, "reasoning_content", None)
        assert thought == ("Look it up." if "Look" in text else None)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 3)


PROSE = "Forty characters of prose come before it"


@both_ways
@pytest.mark.parametrize(
    ("pieces", "options", "expected"),
    [
        ([call("a"), call("b")], {}, ("", [("a", "{}"), ("b", "{}")], "tool_calls")),
        (
            ['<tool_call>{"name":"f","arguments":{"n": 7', "}}</tool_call>"],
            {},
            ("", [("f", '{"n": 7}')], "tool_calls"),
        ),
        (['<tool_call>{"name": "a"}</tool_call>'], {}, ("", [("a", "{}")], "tool_calls")),
        ([call("a")[:-5], "call>"], {"stop": "END"}, ("", [("a", "{}")], "tool_calls")),
        ([call("f", '{"s": "END"}')], {"stop": "END"}, ("", [("f", '{"s": "END"}')], "tool_calls")),
        ([PROSE, call("a")], {}, (PROSE, [("a", "{}")], "tool_calls")),
        ([call("a"), call("b")], {"parallel_tool_calls": False}, ("", [("a", "{}")], "tool_calls")),
        ([call("unknown")], {}, (call("unknown"), [], "stop")),
        ([call("a")], {"tool_choice": "none"}, (call("a"), [], "stop")),
        ([call("a")], {"tool_choice": TOOLS[1]}, (call("a"), [], "stop")),
        (["No."], {"tool_choice": "required"}, ("No.", [], "stop")),
        (["1 <", "tool"], {}, ("1 <tool", [], "stop")),
    ],
)
def test_text_becomes_content_and_calls(client, remote, streamed, pieces, options, expected):
    remote.script = says(*pieces)
    reply = ask(client, streamed, tools=TOOLS, **options)
    assert outcome(reply) == expected
    assert len({c.id for c in reply.choices[0].message.tool_calls or ()}) == len(expected[1])


@both_ways
def test_a_call_that_is_cut_off_ends_with_length(client, remote, streamed):
    remote.script = says('<tool_call>{"name": "f", "arguments": {"city": "Os', finish="length")
    assert outcome(ask(client, streamed, tools=TOOLS)) == ("", [("f", '{"city": "Os')], "length")


@both_ways
def test_a_raw_value_loses_one_newline_at_each_end(client, remote, streamed):
    remote.script = says("<tool_call>\n<function=f>\n<parameter=s>\n  x\n\n</parameter></function>")
    ((_, arguments),) = outcome(ask(client, streamed, "qwen-xml", tools=TOOLS))[1]
    assert json.loads(arguments) == {"s": "  x\n"}


def test_a_calls_first_delta_is_complete_and_comes_after_the_prose(client, remote):
    remote.script = says(PROSE + call("a") + call("b"))
    prose, *deltas = (c.choices[0].delta.to_dict() for c in chunks_of(client, tools=TOOLS))
    assert prose["content"] == PROSE
    for index, name in enumerate("ab"):
        (first,) = deltas[2 * index]["tool_calls"]
        function = {"name": name, "arguments": ""}
        assert first.pop("id")
        assert first == {"index": index, "type": "function", "function": function}


def test_ordinary_text_does_not_wait_for_more(client, remote):
    remote.script = lambda _: stream(delta("hi"), HANG)
    with chunks_of(client, tools=TOOLS) as chunks:
        assert next(chunks).choices[0].delta.content == "hi"


@both_ways
@pytest.mark.parametrize(("first", "logprobs"), [(0, True), (1, True), (0, False), (1, False)])
def test_interleaved_choices_each_have_their_own_calls_and_logprobs(
    client, remote, streamed, first, logprobs
):
    texts = [call("a", '{"n": 1}'), call("b", '{"n": 2}')]
    steps = [
        {"index": i, "delta": {"content": piece}, "logprobs": {"content": [logprob(piece)]}}
        for at in range(0, 80, 5)
        for i in (first, 1 - first)
        if (piece := texts[i][at : at + 5])
    ]
    remote.script = lambda _: stream(*(event({"choices": [step]}) for step in steps), DONE)
    choices = ask(client, streamed, tools=TOOLS, n=2, logprobs=logprobs).choices
    assert list(map(calls_in, choices)) == [[("a", '{"n": 1}')], [("b", '{"n": 2}')]]
    if logprobs:
        assert ["".join(entry.token for entry in c.logprobs.content) for c in choices] == texts


def test_the_remote_gets_plain_messages_and_no_tool_fields(client, remote):
    remote.script = says(call("f", OSLO))
    marked = {"cache_control": {"type": "ephemeral"}}
    said = ask(client, False, tools=TOOLS).choices[0].message.to_dict()
    said["tool_calls"][0] |= marked
    result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "Rain"}
    history = [HI[0] | marked, said | {"prefix": False}, result | marked]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "stop": "END"}
    ask(client, False, messages=history, tools=[TOOLS[2] | marked], **options)
    body = remote.requests[1].body
    assert body.keys() == {"model", "messages"}
    system, user, assistant, told = body["messages"]
    assert (system["role"], user, told["role"]) == ("system", history[0], "user")
    assert "city" in system["content"]
    assert assistant.keys() == {"role", "content", "prefix"}
    assert OSLO in assistant["content"]
    assert "Rain" in told["content"]


@both_ways
def test_stop_strings_end_the_content_and_its_logprobs_but_not_reasoning(client, remote, streamed):
    pieces = ["<think>", "a;", "b", "</think>", "one", ";", "two"]
    remote.script = says(*pieces)
    (choice,) = ask(client, streamed, stop=";", logprobs=True).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("a;b", "one")
    assert [entry.token for entry in choice.logprobs.content] == pieces[:-1]


def test_a_stop_string_closes_the_remotes_stream_and_no_counts_are_made_up(client, remote):
    closed = []

    def script(_):
        yield from stream(delta("one EN"), delta("D two"))[:-1]
        try:
            yield HANG
        finally:
            closed.append(True)

    remote.script = script
    options = {"tools": TOOLS, "stop": "END", "stream_options": {"include_usage": True}}
    text, last = chunks_of(client, **options)
    assert (text.choices[0].delta.content, last.choices[0].stop_reason) == ("one ", "END")
    assert last.usage is None
    wait_until(lambda: closed, timeout=20)


@pytest.mark.parametrize("fault", [CLOSE, event({"error": {"message": "lost"}})])
def test_held_text_comes_before_a_failure(client, remote, fault):
    remote.script = lambda _: stream(delta("a <tool_c"), fault)
    seen = []
    with pytest.raises(openai.APIError):
        seen.extend(chunk.choices[0] for chunk in chunks_of(client, tools=TOOLS))
    assert "".join(choice.delta.content for choice in seen) == "a <tool_c"
    assert not any(choice.finish_reason for choice in seen)


@both_ways
def test_what_the_remote_has_split_out_itself_is_kept(client, remote, streamed):
    theirs = {"index": 0, "id": "theirs", "function": {"name": "a", "arguments": "{}"}}
    fields = {"reasoning_content": "Hm.", "tool_calls": [theirs]}
    remote.script = says("Ok", call("b"), finish="tool_calls", **fields)
    reply = ask(client, streamed, "thinker", tools=TOOLS)
    content, calls, reason = outcome(reply)
    assert (content, sorted(calls), reason) == ("Ok", [("a", "{}"), ("b", "{}")], "tool_calls")
    assert reply.choices[0].message.reasoning_content == "Hm."


@both_ways
def test_a_refusal_is_not_parsed(client, remote, streamed):
    remote.script = says(refusal=call("a"))
    message = ask(client, streamed, tools=TOOLS).choices[0].message
    assert (message.refusal, message.tool_calls) == (call("a"), None)


def test_reasoning_is_open_at_the_start_unless_thinking_is_off(client, remote):
    remote.script = says("Hm.\n</think>\n\nYes")
    message = ask(client, True, "thinker").choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes")
    remote.script = says("Yes")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert outcome(ask(client, True, "thinker", extra_body=off)) == ("Yes", [], "stop")


@pytest.mark.parametrize("end", ["</think>", "<|close|>think<|sep|><|open|>response<|sep|>"])
def test_opened_reasoning_ends_as_any_version_ends_it(client, remote, end):
    remote.script = says("Hm.", end, "Yes")
    message = ask(client, True, "moon").choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes")


def test_a_format_is_left_to_the_remote_unless_that_would_rule_out_calls(client, remote):
    class Weather(pydantic.BaseModel):
        degrees: int

    remote.script = says('{"degrees": 4}')
    for tools in (openai.omit, [openai.pydantic_function_tool(Weather, name="f")]):
        options = {"model": "hermes", "messages": HI, "response_format": Weather, "tools": tools}
        assert client.chat.completions.parse(**options).choices[0].message.parsed.degrees == 4
    alone, with_tools = (request.body for request in remote.requests)
    assert (alone["messages"], alone["response_format"]["type"]) == (HI, "json_schema")
    assert "response_format" not in with_tools
    assert "fits this schema" in with_tools["messages"][0]["content"]


def test_a_text_completion_is_untouched(client, remote):
    remote.script = lambda _: whole(200, {"choices": [{"text": call("a")}]})
    reply = client.completions.create(model="hermes", prompt="Hi", stop="END")
    assert (reply.choices[0].text, remote.requests[0].body["stop"]) == (call("a"), ["END"])


@both_ways
@pytest.mark.parametrize("model", ["hermes", "native"])
def test_functions_get_one_function_call(client, remote, streamed, model):
    functions = [{"name": "f", "arguments": OSLO}, {"name": "a", "arguments": "{}"}]
    theirs = [{"index": i, "function": function} for i, function in enumerate(functions)]
    remote.script = says(call("f", OSLO), call("a"))
    if model == "native":
        remote.script = says(finish="tool_calls", tool_calls=theirs)
    (choice,) = ask(client, streamed, model, functions=FUNCTIONS).choices
    assert choice.message.function_call.to_dict() == functions[0]
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "function_call")


@both_ways
def test_a_calls_signature_goes_to_the_client_and_back(client, remote, streamed):
    signature = {"google": {"thought_signature": "c2ln"}}
    theirs = {"id": "1", "function": {"name": "a", "arguments": "{}"}, "extra_content": signature}
    remote.script = says(tool_calls=[theirs])
    said = ask(client, streamed, "native", tools=TOOLS).choices[0].message
    ask(client, False, "native", [*HI, said.to_dict()])
    assert remote.requests[1].body["messages"][1]["tool_calls"][0]["extra_content"] == signature


@pytest.mark.parametrize("offer", [{"tools": TOOLS}, {"functions": FUNCTIONS}])
def test_the_openapi_document_is_true_of_calls(gateway, remote, offer):
    def check(value, described):
        jsonschema.validate(value, described["schema"] | {"components": document["components"]})

    remote.script = says("<think>Hm.</think>", call("f", OSLO))
    path, body = "/v1/chat/completions", {"model": "hermes", "messages": HI, **offer}
    document = gateway.ask("/openapi.json").json()
    operation = document["paths"][path]["post"]
    replies = operation["responses"]["200"]["content"]
    check(body, operation["requestBody"]["content"]["application/json"])
    check(gateway.ask(path, body).json(), replies["application/json"])
    for chunk in gateway.ask(path, body | {"stream": True}).events[:-1]:
        check(json.loads(chunk), replies["text/event-stream"])


def test_a_format_given_at_the_start_lasts_until_the_model_is_stopped(gateway, client, remote):
    remote.script = says(call("a"))
    gateway.ask("/v1/models/stop", {"model": "native"})
    start = ["models", "load", "native", "--url", gateway.url, "--tool-format", "hermes"]
    assert run_tokenrig(*start).returncode == 0
    assert outcome(ask(client, False, "native")) == ("", [("a", "{}")], "tool_calls")
    gateway.ask("/v1/models/stop", {"model": "native"})
    assert outcome(ask(client, False, "native")) == (call("a"), [], "stop")


@pytest.mark.parametrize("way", ["url", "in-process"])
def test_the_librarys_message_drives_a_loop(gateway, remote, way):
    model = {"engine": "openai", "base_url": remote.url, "source": "m", "tool_format": "hermes"}
    place = {"url": gateway.url} if way == "url" else {"config": {"models": {"hermes": model}}}
    options = {"tools": TOOLS, "reasoning_effort": "low"}
    with tokenrig.Client(**place) as library:
        remote.script = says("<think>Hm.</think>", call("f", OSLO))
        (batched,) = library.chat_batch("hermes", [HI], **options)
        events = list(library.stream("hermes", HI, **options))
        reply = library.chat("hermes", HI, tool_choice="required", **options)
        remote.script = says('{"wet": true}')
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Rain"}
        history = [*HI, reply.message, result]
        answer = library.chat("hermes", history, response_format={"type": "json_object"})
    assert batched.tool_calls[0].arguments == reply.tool_calls[0].arguments == OSLO
    assert [e.name for e in events if isinstance(e, tokenrig.ToolCallStart)] == ["f"]
    assert answer.text == '{"wet": true}'
    first, *_, last = (request.body for request in remote.requests)
    assert (first["reasoning_effort"], last["response_format"]) == ("low", {"type": "json_object"})
    _, said, told = last["messages"]
    assert (said["reasoning_content"], OSLO in said["content"]) == ("Hm.", True)
    assert "Rain" in told["content"]


def test_a_terminal_chat_dims_reasoning_and_passes_it_back(gateway, remote, tmp_path, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    remote.script = says("<think>Hm.</think>Yes")
    command = ["chat", "hermes", "--url", gateway.url]
    with contextlib.closing(Terminal(*command, cwd=tmp_path, kind="xterm")) as terminal:
        for _ in range(2):
            terminal.read_through("> ")
            terminal.type("Hi\n")
            assert "\x1b[2mHm.\x1b[22m" in terminal.read_through("Yes")
    said = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
    assert remote.requests[1].body["messages"] == [*HI, said, *HI]
