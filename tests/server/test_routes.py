import json

import jsonschema
import openai
import pytest
from openapi_spec_validator import validate

from tests.support.server import answer_on
from tests.support.smol import SMOL

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


def test_models_are_listed_with_their_context(server):
    models = server.client().models
    (listed,) = models.list()
    assert (listed.id, listed.max_model_len, listed.loaded) == (SMOL, 2048, True)
    assert models.retrieve(SMOL) == listed
    with pytest.raises(openai.NotFoundError):
        models.retrieve("another")


def test_tokens_go_there_and_back(server):
    text = " 满 🙂\x00\n<|im_end|>"
    tokenized = server.ask("/tokenize", {"model": SMOL, "prompt": text}).json()
    assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["tokens"]), 2048)
    assert server.ask("/detokenize", {"tokens": tokenized["tokens"]}).json() == {"prompt": text}


def test_the_openapi_document_is_valid_and_true(server):
    document = server.ask("/openapi.json").json()
    validate(document)
    bodies = {
        "/v1/chat/completions": HELLO | {"logprobs": True, "top_logprobs": 1},
        "/v1/completions": {"prompt": "a", "max_tokens": 2, "logprobs": 1},
        "/inferences/server/chat_completion": HELLO | {"engine": "llama-cpp"},
        "/inferences/server/modelstatus": {"model": SMOL},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [100]},
    }
    assert document["paths"].keys() > {*bodies, "/v1/models", "/health"}

    def check(value, described):
        jsonschema.validate(value, described["schema"] | {"components": document["components"]})

    for path, operations in document["paths"].items():
        # test_admin_routes.py, tests/compat and tests/console/test_access.py check the others.
        operation = operations.get("post" if path in bodies else "get")
        if operation is None or path == "/metrics" or path.startswith("/api/"):
            continue
        content = operation["responses"]["200"]["content"]
        body = bodies.get(path)
        check(server.ask(path.format(id=SMOL), body).json(), content["application/json"])
        if body is not None:
            check(body, operation["requestBody"]["content"]["application/json"])
        if "text/event-stream" in content:
            streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
            for event in server.ask(path, streamed).events[:-1]:
                check(json.loads(event), content["text/event-stream"])


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/chat/completions", HELLO, 404, "/v1"),
        ("/v1/chat/completions", None, 405, "no route GET"),
        ("/v1/chat/completions", b"", 400, "no body"),
        ("/v1/chat/completions", b'{"messages": [', 400, "not valid JSON"),
        ("/v1/chat/completions", b"[" * 100_000, 400, "json_depth"),
        ("/v1/chat/completions", HELLO | {"n": 129}, 400, "limit is 128"),
        ("/v1/chat/completions", HELLO | {"verbosity": "low", "stream": True}, 400, "'verbosity'"),
        ("/tokenize", {}, 400, "'prompt' or 'messages'"),
        ("/detokenize", {"tokens": [10**6]}, 400, "token id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_openais_shape(server, path, body, status, words):
    answer = server.ask(path, body)
    assert answer.status == status
    assert answer.error.keys() == {"message", "type", "param", "code"}
    assert words in answer.error["message"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    connection = server.send("/v1/completions", b"{", {"content-length": str(32 * 2**20 + 1)})
    answer = answer_on(connection)
    assert answer.status == 413
    assert "body_bytes" in answer.error["message"]


def test_a_large_body_of_unknown_length_is_refused_before_it_ends(server):
    connection = server.connect()
    connection.putrequest("POST", "/v1/completions")
    connection.putheader("transfer-encoding", "chunked")
    connection.endheaders()
    for _ in range(33):
        connection.send(b"100000\r\n" + b" " * 2**20 + b"\r\n")
    assert answer_on(connection).status == 413


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http2_is_declined_and_the_request_served(server, chunked):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMA"}
    connection = server.connect()
    for text in ("first", "second"):
        body = json.dumps({"prompt": text}).encode()
        connection.request("POST", "/tokenize", iter([body]) if chunked else body, offer)
        assert json.load(connection.getresponse())["count"] == 1


def test_tokenize_gives_the_prompt_that_a_chat_with_tools_uses(server):
    tools = [{"type": "function", "function": {"name": "tide", "description": "Gives tides."}}]
    asked = {"messages": HELLO["messages"], "tools": tools, "tool_choice": "required"}
    tokens = server.ask("/tokenize", asked).json()["tokens"]
    assert "Gives tides." in server.ask("/detokenize", {"tokens": tokens}).json()["prompt"]
    reply = server.ask("/v1/chat/completions", asked | {"max_tokens": 1}).json()
    assert reply["usage"]["prompt_tokens"] == len(tokens)
    refusal = server.ask("/tokenize", {"prompt": "a", "tools": tools})
    assert refusal.error["param"] == "tools"
