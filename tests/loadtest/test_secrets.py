import random
import re

import pytest

from tests.support.scripted_server import delta, event
from tokenrig.loadtest.exchange import Exchange
from tokenrig.protocol.chunks import read_chunk
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.sse import EventDecoder


def hidden(secrets, body, status=200):
    return Exchange(0, 1, status=status, body=body).without(secrets).body


def test_quoted_text_has_no_key_even_where_it_is_cut_short():
    secrets = Secrets.of(["Bearer sk-mine"], "key=in%2Bquery&api-version=2024-10-21")
    assert secrets.quote("in+query\n in%2Bquery 2024-10-21") == "******** ********** 2024-10-21"
    assert "sk-" not in secrets.quote("x" * 296 + "sk-mine")


def test_a_key_is_hidden_however_json_writes_it():
    assert hidden(Secrets.of(["ab/cd-12"]), rb'"ab/cd-12 ab\/cd-12"') == b'"******** *********"'


def test_a_placeholder_key_does_not_garble_a_reply_but_is_hidden_in_errors():
    secrets = Secrets.of(["Bearer token"])
    assert hidden(secrets, b'{"prompt_tokens":1}') == b'{"prompt_tokens":1}'
    assert hidden(secrets, b'{"error":"bad token"}') == b'{"error":"bad *****"}'
    assert hidden(secrets, b"bad token", status=401) == b"bad *****"


def test_a_key_among_the_extra_fields_is_hidden_and_the_rest_is_not():
    extra = {"source": [{"api_key": "letters", "index": "letter"}], "top_k": 5}
    secrets = Secrets.of([], extra=extra)
    shown = {"source": [{"api_key": "*******", "index": "letter"}], "top_k": 5}
    assert secrets.hide_in_fields(extra) == shown
    assert secrets.hide_in_request(b'{"api_key":"letters"}') == b'{"api_key":"*******"}'


@pytest.mark.parametrize(
    ("secrets", "echo"),
    [
        (Secrets.of(["session=Key0123456; theme=dark"]), b"Key0123456"),
        (Secrets.of([], extra={"h": {"Authorization": "Bearer Key0123456"}}), b"Key0123456"),
        (Secrets.of([], "Key0123456"), b"Key0123456"),
        (Secrets.of(["Key+01/23456=="]), rb"Key\u002B01/23456=="),
        (Secrets.of(["Key+01/23456=="]), rb"Key+01/23456\u003d\u003d"),
        (Secrets.of(["Key+01/23456=="]), b"Key%2B01%2F23456%3D%3D"),
    ],
)
def test_a_key_is_found_inside_its_wrapping_and_under_escapes(secrets, echo):
    assert hidden(secrets, b"bad " + echo, status=401) == b"bad " + b"*" * len(echo)


KEY = "sk-Abc/123def456GHI789"
WAYS = [
    delta,
    lambda text: delta([{"type": "text", "text": text}]),
    lambda text: delta(reasoning_content=text, reasoning=text),
    lambda text: delta(refusal=text).replace(b"/", rb"\/"),
    lambda text: delta(tool_calls=[{"index": 0, "function": {"arguments": text}}]),
    lambda text: delta(tool_calls=[{"index": 0, "id": "a", "function": {"name": text}}]),
    lambda text: event({"id": "chunks", "choices": [{"delta": {"tool_calls": [{"id": text}]}}]}),
    lambda text: event({"model": "ms", "choices": [{"delta": {"audio": {"transcript": text}}}]}),
    lambda text: event({"delta": {"type": "signature_delta", "signature": text}}),
    lambda text: event({"choices": [{"text": text}]}),
    lambda text: event({"type": "response.output_text.delta", "delta": text}),
    lambda text: event({"delta": {"thinking": text}}),
    lambda text: event({"delta": {"partial_json": text}}),
]


@pytest.mark.parametrize("way", WAYS)
def test_a_key_is_starred_however_chunks_split_it(way):
    chance, text = random.Random(0), f'It is "{KEY}",\n满 {KEY}. Yes'
    starred = text.replace(KEY, "*" * len(KEY))
    for count in range(1, len(text)):
        cuts = sorted(chance.sample(range(1, len(text)), count))
        spans = list(zip([0, *cuts], [*cuts, None], strict=True))
        body = b"".join(way(text[a:b]) for a, b in spans)
        found = hidden(Secrets.of([KEY]), body)
        assert len(found) == len(body)
        # An escaped slash is two bytes, and so two stars.
        expected = b"".join(way(starred[a:b]) for a, b in spans)
        assert re.sub(rb"\*+", b"*", found) == re.sub(rb"\*+", b"*", expected)


@pytest.mark.parametrize(
    "between",
    [
        delta(reasoning="hm"),
        event({"choices": [{"index": 1, "delta": {"content": "other"}}]}),
        b": ping\n\n",
    ],
)
def test_a_key_is_starred_across_another_choice_or_field(between):
    def body(text):
        return delta(text[:9]) + between + delta(text[9:])

    assert hidden(Secrets.of([KEY]), body(KEY)) == body("*" * len(KEY))


def test_a_key_is_starred_from_reasoning_into_text_and_where_the_reply_breaks_off():
    def body(text):
        return delta(reasoning=text[:9]) + delta(text[9:])

    assert hidden(Secrets.of([KEY]), body(KEY)) == body("*" * len(KEY))
    assert hidden(Secrets.of([KEY]), body(KEY[:-1])) == body("*" * (len(KEY) - 1))
    assert hidden(Secrets.of([KEY]), delta("asks")) == delta("asks")


@pytest.mark.parametrize(
    "logprobs",
    [
        lambda text: {"content": [{"token": text, "logprob": -1, "bytes": list(text.encode())}]},
        lambda text: {"content": [{"top_logprobs": [{"token": text, "bytes": [*text.encode()]}]}]},
        lambda text: {"tokens": [text], "top_logprobs": [{text: -1, '"]': -2}]},
    ],
)
def test_logprobs_do_not_spell_the_key_out_again(logprobs):
    parts = KEY[:9], KEY[9:]
    body = b"".join(event({"choices": [{"text": t, "logprobs": logprobs(t)}]}) for t in parts)
    found = hidden(Secrets.of([KEY]), body)
    assert len(found) == len(body)
    assert not [t for t in parts if t.encode() in found or str([*t.encode()]).encode() in found]
    texts = [read_chunk(data).text for data in EventDecoder().feed(found)]
    assert texts == ["*" * len(text) for text in parts]
