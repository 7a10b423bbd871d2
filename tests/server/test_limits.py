"""Each limit, just under and far over, on every route, with memory capped.

Unless FULL_LIMITS is set, three of the sizes are made small, and one route reads a remote's event.
"""

import json
import os
import sys

import pytest

from tests.support.faults.resource_usage import cap_memory
from tests.support.faults.strict_replies import PATHS, read_reply
from tests.support.faults.traffic import body_for
from tests.support.scripted_server import DONE, ScriptedServer, delta, stream
from tests.support.server import Server, answer_on
from tests.support.tiny_gguf import CONTEXT, write_tiny_encoder, write_tiny_gguf
from tokenrig.core.limits import Limits
from tokenrig.protocol.sse import MAX_EVENT_BYTES

SMALL = {"body_bytes": 2**21, "json_items": 2**17, "tokenize_length": 2**17}
CHANGED = {} if os.environ.get("FULL_LIMITS") else SMALL
LIMITS = Limits(**CHANGED)
BODIES = {path: body_for(api, "a", 1, model="tiny") for api, path in PATHS.items()} | {
    "/v1/messages/count_tokens": body_for("messages", "a", 1, model="tiny"),
    "/v1/embeddings": {"model": "embedder", "input": "a"},
    "/tokenize": {"model": "tiny", "prompt": "a"},
    "/detokenize": {"model": "tiny", "tokens": [5]},
}
CHAT, TEXT, RESPONSES, MESSAGES, COUNT, EMBED, TOKENIZE, DETOKENIZE = BODIES


@pytest.fixture(scope="module")
def remote():
    with ScriptedServer() as running:
        yield running


@pytest.fixture(scope="module")
def capped(tmp_path_factory, remote):
    folder = tmp_path_factory.mktemp("models")
    limits = ", ".join(f"{name} = {value}" for name, value in CHANGED.items())
    config = f"""
        limits = {{ {limits} }}
        [models.tiny]
        source = "{write_tiny_gguf(folder / "tiny.gguf", "plain")}"
        [models.embedder]
        source = "{write_tiny_encoder(folder / "embedder.gguf")}"
        [models.remote]
        source = "m"
        engine = "openai"
        base_url = "{remote.url}"
        retries = 0
        [models.narrow]
        source = "m"
        engine = "openai"
        base_url = "{remote.url}"
        event_bytes = 1000
    """
    with Server("tiny", "embedder", config=config, no_proxy="127.0.0.1") as server:
        if sys.platform == "linux":
            cap_memory(server, 600)
        yield server
        assert "Traceback" not in server.log
        assert "The worker of" not in server.log


def refusal(answer, path):
    api = "messages" if path in (MESSAGES, COUNT) else "chat"
    return answer.status, read_reply(api, answer.status, answer.body, streamed=False).error


def assert_refused(answer, path, words, status=400):
    got, message = refusal(answer, path)
    assert got == status
    assert words in message


def carrying(path, value):
    """A valid body, with this JSON in a field that nothing reads."""
    return json.dumps(BODIES[path]).encode()[:-1] + b', "ballast": %b}' % value


@pytest.mark.parametrize("path", BODIES)
def test_the_size_of_a_body(capped, path):
    room = LIMITS.body_bytes - len(carrying(path, b'""'))
    assert capped.ask(path, carrying(path, b'"%b"' % (b"x" * room))).status == 200
    for size in (LIMITS.body_bytes + 1, 2**40):
        answer = capped.ask(path, b"{", {"content-length": str(size)})
        assert_refused(answer, path, "body_bytes", 413)


@pytest.mark.parametrize("path", BODIES)
def test_nesting(capped, path):
    def nested(depth):
        return capped.ask(path, carrying(path, b"[" * (depth - 1) + b"]" * (depth - 1)))

    assert nested(LIMITS.json_depth).status == 200
    for depth in (LIMITS.json_depth + 1, 100_000):
        assert_refused(nested(depth), path, "json_depth")


@pytest.mark.parametrize(("path", "item"), [(CHAT, b"{}"), (RESPONSES, b"[]"), (MESSAGES, b'"ab"')])
def test_a_body_of_tiny_items_is_refused_before_it_is_parsed(capped, path, item):
    def holding(count):
        return capped.ask(path, carrying(path, b"[%b0]" % ((item + b",") * count)))

    assert holding(LIMITS.json_items - 20).status == 200
    assert_refused(holding(LIMITS.body_bytes // (len(item) + 1) - 100), path, "json_items")


def tools(path, count):
    schema = {"type": "object"}
    shaped = {
        CHAT: lambda name: {"type": "function", "function": {"name": name, "parameters": schema}},
        RESPONSES: lambda name: {"type": "function", "name": name, "parameters": schema},
    }.get(CHAT if path == TOKENIZE else path, lambda name: {"name": name, "input_schema": schema})
    # So many don't fit the tiny model's context.
    model = "tiny" if path in (COUNT, TOKENIZE) else "remote"
    chat = {"prompt": None, "messages": BODIES[CHAT]["messages"]} if path == TOKENIZE else {}
    return {"tools": [shaped(f"t{i}") for i in range(count)], "model": model, **chat}


def functions(path, count):
    return {"functions": [{"name": f"t{i}"} for i in range(count)], "model": "remote"}


def stops(path, count):
    return {"stop_sequences" if path == MESSAGES else "stop": [f"s{i}" for i in range(count)]}


def top(path, count):
    flag = {"logprobs": True} if path == CHAT else {}
    return {"logprobs": count} if path == TEXT else {"top_logprobs": count, **flag}


def scored_prompts(path, count):
    return {"prompt": ["ab"] * count, "echo": True, "logprobs": 1, "max_tokens": 0}


COUNTED = [
    ("choices", lambda path, count: {"n": count} | top(path, 20), (CHAT, TEXT)),
    ("total_choices", scored_prompts, (TEXT,)),
    ("stop_strings", stops, (CHAT, TEXT, RESPONSES, MESSAGES)),
    ("top_logprobs", top, (CHAT, TEXT, RESPONSES)),
    ("tools", tools, (CHAT, RESPONSES, MESSAGES, COUNT, TOKENIZE)),
    ("tools", functions, (CHAT,)),
    ("embedding_inputs", lambda _, count: {"input": ["a"] * count}, (EMBED,)),
]


@pytest.mark.parametrize(
    ("setting", "fields", "path"), [(*row[:2], path) for row in COUNTED for path in row[2]]
)
def test_a_count(capped, setting, fields, path):
    limit = getattr(LIMITS, setting)
    answer = capped.ask(path, BODIES[path] | fields(path, limit))
    assert answer.status == 200, answer.body
    for count in (limit + 1, 10 * limit):
        answer = capped.ask(path, BODIES[path] | fields(path, count))
        assert_refused(answer, path, f"raise {setting} under")


@pytest.mark.parametrize("path", [TOKENIZE, DETOKENIZE, COUNT])
def test_the_length_to_tokenize(capped, path):
    def ask(size):
        fields = {TOKENIZE: {"prompt": "a" * size}, DETOKENIZE: {"tokens": [5] * size}}
        return capped.ask(path, BODIES[path] | fields.get(path, body_for("chat", "a" * size, 1)))

    # A whole request is measured to count its tokens.
    assert ask(LIMITS.tokenize_length - 1000 * (path == COUNT)).status == 200
    assert_refused(ask(2 * LIMITS.tokenize_length), path, "tokenize_length")


@pytest.mark.parametrize("api", PATHS)
def test_the_context(capped, api):
    def ask(characters):
        return capped.ask(PATHS[api], body_for(api, "c" * characters, 10**9, model="tiny"))

    # Besides the text there is a start token, a space, and in a chat an end token.
    fitting = CONTEXT - (3 if api == "completions" else 4)
    usage = ask(fitting).json()["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) <= 1
    for characters in (fitting + 1, LIMITS.body_bytes - 200):
        assert_refused(ask(characters), PATHS[api], f"maximum context length is {CONTEXT}")


@pytest.mark.parametrize("streamed", [False, True])
def test_an_echo_of_gigabytes_is_refused_before_it_is_computed(capped, streamed):
    body = {"prompt": [[5] * 2000] * 16, "n": 128, "echo": True, "logprobs": 20, "stream": streamed}
    assert_refused(capped.ask(TEXT, BODIES[TEXT] | body), TEXT, "request_memory", 413)


@pytest.mark.parametrize("api", ["responses"] if CHANGED else PATHS)
def test_a_remotes_event(capped, remote, api):
    def chunk(size):
        return b'data: {"choices":[],"ballast":"%b"}\n\n' % (b"x" * size)

    def ask(*steps):
        first = b'data: {"choices":[{"index":0,"text":"a"}]}\n\n'
        remote.script = lambda _: stream(first if api == "completions" else delta("a"), *steps)
        body = body_for(api, "a", 1, model="remote", stream=True)
        answer = answer_on(capped.send(PATHS[api], body))
        return read_reply(api, answer.status, answer.body, streamed=True)

    assert ask(chunk(MAX_EVENT_BYTES - 100), delta(None, "stop"), DONE).error is None
    unending = ask(b"data: " + b"x" * (MAX_EVENT_BYTES + 2**20))
    assert f"more than {MAX_EVENT_BYTES} bytes" in unending.error


def test_a_remote_has_a_limit_of_its_own_on_an_event(capped, remote):
    body = BODIES[CHAT] | {"model": "narrow"}
    remote.script = lambda _: stream(delta("a" * 800, "stop"), DONE)
    assert capped.ask(CHAT, body).status == 200
    remote.script = lambda _: stream(delta("a" * 1000, "stop"), DONE)
    assert_refused(capped.ask(CHAT, body), CHAT, "more than 1000 bytes", 502)
