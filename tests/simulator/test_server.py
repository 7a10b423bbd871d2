import json
import signal

import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.server import run_tokenrig
from tests.support.simulator import Simulator

HELLO = [{"role": "user", "content": "one two three"}]
CHAT = "/v1/chat/completions"


def test_a_stream_has_a_chunk_for_each_token_and_fits_the_schema(instant):
    answer = instant.ask(CHAT, {"model": "any", "messages": HELLO, "stream": True, "max_tokens": 3})
    *events, done = answer.events
    chunks = [ChatCompletionChunk.model_validate_json(event) for event in events]
    assert [chunk.choices[0].delta.content for chunk in chunks] == [" the"] * 3 + [None]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", None, None, None]
    assert chunks[-1].choices[0].finish_reason == "length"
    assert {chunk.model for chunk in chunks} == {"any"}
    assert not any(chunk.usage for chunk in chunks)
    assert done == "[DONE]"


def test_usage_ends_a_stream_that_asks_for_it(instant):
    *_, last = instant.client().chat.completions.create(
        model="m", messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 3, 7)


@pytest.mark.parametrize(
    ("length", "tokens"),
    [({}, 7), ({"max_tokens": None}, 7), ({"max_tokens": 2}, 2), ({"max_completion_tokens": 9}, 9)],
)
def test_a_reply_is_as_long_as_it_may_be(instant, length, tokens):
    reply = ChatCompletion.model_validate(instant.ask(CHAT, {"messages": HELLO} | length).json())
    assert reply.choices[0].message.content == " the" * tokens
    assert reply.usage.completion_tokens == tokens


def test_images_tools_and_unknown_fields_are_accepted(instant):
    parts = [{"type": "text", "text": "a b"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    body = {"messages": [{"role": "user", "content": parts}], "tools": [{}], "novel": 1}
    assert instant.ask(CHAT, body).json()["usage"]["prompt_tokens"] == 2


@pytest.mark.parametrize("prompt", ["a b", ["a b"], [5, 6], [[5, 6]]])
def test_text_completions_are_the_same_streamed_or_not(instant, prompt):
    create = instant.client().completions.create
    whole = create(model="m", prompt=prompt, max_tokens=4)
    chunks = create(model="m", prompt=prompt, max_tokens=4, stream=True)
    assert whole.choices[0].text == "".join(c.choices[0].text for c in chunks) == " the" * 4
    assert whole.usage.prompt_tokens == 2


def test_embeddings_depend_on_the_input_and_not_on_the_encoding(instant):
    create = instant.client().embeddings.create
    packed = create(model="m", input=["a", "b c", "a"], dimensions=16)
    plain = create(model="m", input="a", dimensions=16, encoding_format="float")
    a, b, again = (item.embedding for item in packed.data)
    assert a == again == plain.data[0].embedding != b
    assert (len(a), np.linalg.norm(a)) == (16, pytest.approx(1))
    assert packed.usage.prompt_tokens == 4


def test_there_is_one_model_and_it_goes_by_any_name(instant):
    assert [model.id for model in instant.client().models.list()] == ["simulated"]
    assert instant.client().models.retrieve("a/b").id == "a/b"
    assert instant.ask("/health").json() == {"status": "ok"}


def test_every_reply_has_its_own_request_id(instant):
    bodies = [{"messages": HELLO}, {"messages": HELLO, "stream": True}, {}]
    answers = [instant.ask("/health"), *(instant.ask(CHAT, body) for body in bodies)]
    assert len({answer.headers["x-request-id"] for answer in answers} - {None}) == 4


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, b"", "not valid JSON"),
        (CHAT, b'{"model": "\xff"}', "not valid JSON"),
        (CHAT, b'{"model": "\\ud800"}', "not valid JSON"),
        (CHAT, b"[]", "expected `object`"),
        pytest.param(CHAT, b'{"x":' + b"[" * 100_000, "nested", id="deep"),
        (CHAT, {}, "'messages'"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "'messages[0].content'"),
        (CHAT, {"messages": HELLO, "max_tokens": 0}, "'max_tokens'"),
        (CHAT, {"messages": HELLO, "max_tokens": 10**30}, "'max_tokens'"),
        (CHAT, {"messages": HELLO, "stream": "yes"}, "'stream'"),
        (CHAT, {"messages": HELLO, "n": 2}, "'n'"),
        ("/v1/completions", {"prompt": ["a", "b"]}, "several"),
        ("/v1/completions", {"prompt": ["a", 1]}, "mixes"),
        ("/v1/embeddings", {"input": []}, "'input'"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "2048"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "'encoding_format'"),
    ],
)
def test_a_bad_body_gets_a_400_that_names_the_cause(instant, path, body, words):
    answer = instant.ask(path, body)
    assert answer.status == 400
    assert words in answer.error["message"]


def test_a_wrong_route_or_method_is_named(instant):
    assert instant.ask("/v1/nothing").status == 404
    answer = instant.ask(CHAT)
    assert (answer.status, answer.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize("header", ["host", "origin"])
def test_a_web_page_cannot_drive_it(instant, header):
    assert instant.ask("/stats", headers={header: "pages.example"}).status == 403


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_it_even_in_the_middle_of_a_stream(number, code):
    with Simulator("--gap", "1h") as simulator:
        connection = simulator.send(CHAT, {"messages": HELLO, "stream": True})
        assert json.loads(connection.getresponse().readline()[6:])["choices"]
        simulator.process.send_signal(number)
        assert simulator.process.wait(60) == code
        assert len(simulator.log.splitlines()) == 2


@pytest.mark.parametrize("option", [("--ttft", "soon"), ("--gap", "9" * 400), ("--slots", 0)])
def test_a_wrong_option_is_named(option):
    result = run_tokenrig("simulate", "--port", 0, *option)
    assert result.returncode == 2
    assert option[0] in result.stderr
