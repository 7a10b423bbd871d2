import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted_server import DONE, delta, event
from tokenrig.core.errors import InvalidInput
from tokenrig.core.events import Extras, Finish
from tokenrig.core.limits import Limits
from tokenrig.core.reply import Reply
from tokenrig.protocol.anthropic.reply import MessagesEncoder
from tokenrig.protocol.chat import ChatEncoder
from tokenrig.protocol.responses.encoder import ResponseEncoder
from tokenrig.protocol.responses.request import ResponseRequest
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.signatures import Signatures
from tokenrig.protocol.upstream import reader as reader_module
from tokenrig.protocol.upstream.reader import ReplyReader

BODY = ResponseRequest(input="a")
REQUEST = BODY.generation(Limits(), {})
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}


def read(*chunks):
    reader = ReplyReader(REQUEST, Secrets(), streamed=True, extras=True)
    return reader.feed(b"".join([*chunks, DONE])), reader.error


def extras_of(*chunks):
    reply = Reply(1)
    reply.add(read(*chunks)[0])
    return reply.choices[0].extras


def test_padding_and_empty_fields_are_no_extras():
    chunk = event({"choices": [{"delta": {"annotations": []}}], "obfuscation": "x", "a": None})
    assert extras_of(chunk, event({"type": "ping"})) is None


_TEXT_CHUNKS = st.fixed_dictionaries(
    {
        "choices": st.tuples(
            st.fixed_dictionaries(
                {
                    "delta": st.sampled_from(
                        [{"content": "a"}, {"reasoning": "r"}, {"thought_signature": "s"}]
                    )
                },
                optional={"token_ids": st.sampled_from([None, [7]])},
            )
        )
    },
    optional={
        "system_fingerprint": st.sampled_from([None, "one", "two", 3]),
        "service_tier": st.sampled_from([None, "flex"]),
        "provider": st.sampled_from(["x", "y"]),
    },
)


@given(st.lists(_TEXT_CHUNKS, min_size=1, max_size=8))
def test_decoding_plain_chunks_only_once_changes_no_event(chunks):
    stream = list(map(event, chunks))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader_module, "_MAX_PLAIN_MISSES", 0)
        decoded_twice = read(*stream)
    assert read(*stream) == decoded_twice


def test_pieces_are_joined_and_repetitions_are_not():
    def chunk(token, **message):
        return event({"choices": [{"delta": message, "token_ids": [token]}], "citations": ["u"]})

    chunks = chunk(7, note="a", images=[1]), chunk(7, note="b", images=[1]), chunk(8, images=[2])
    message = {"note": "ab", "images": [1, 2]}
    assert extras_of(*chunks) == Extras(
        0, message, {}, {"token_ids": [7, 7, 8]}, {"citations": ["u"]}
    )


@pytest.mark.parametrize(
    ("pieces", "blocks"),
    [
        (
            [{"text": "a"}, {"text": "b", "signature": "s"}, {"text": "c"}, {"signature": "t"}],
            [{"text": "ab", "signature": "s"}, {"text": "c", "signature": "t"}],
        ),
        (
            [{"summary": "a", "index": 0}, {"summary": "b", "index": 1}],
            [{"summary": "a", "index": 0}, {"summary": "b", "index": 1}],
        ),
        (
            [{"data": "a", "index": 0}, {"data": "b", "index": 0}],
            [{"data": "a", "index": 0}, {"data": "b", "index": 1}],
        ),
    ],
)
def test_each_block_of_reasoning_is_whole_and_apart(pieces, blocks):
    chunks = [delta(reasoning_details=[piece]) for piece in pieces]
    assert extras_of(*chunks).message == {"reasoning_details": blocks}


def test_a_whole_reply_keeps_its_fields_as_they_came():
    own = {"reasoning_details": [{"text": "a"}, {"text": "b"}]}
    message = {"tool_calls": [CALL | {"thought_signature": "s"}], **own}
    reader = ReplyReader(REQUEST, Secrets(), streamed=False, extras=True)
    reader.feed(json.dumps({"choices": [{"message": message}], "usage": {"cost": 0}}).encode())
    calls = {"c": {"thought_signature": "s"}}
    assert reader.feed(b"")[-3] == Extras(0, own, calls, usage={"cost": 0})


def test_endless_extras_end_the_reply(monkeypatch):
    monkeypatch.setattr(reader_module, "MAX_BODY_BYTES", 100)
    assert read(*(delta(images=[i]) for i in range(20)))[1].code == "malformed_reply"


@pytest.mark.parametrize(
    ("given", "expected"),
    [("stop", "tool_calls"), ("STOP", "tool_calls"), ("eos", "tool_calls"), ("length", "length")],
)
def test_a_reply_that_ends_by_itself_with_a_call_ends_for_that_call(given, expected):
    assert read(delta(tool_calls=[CALL]), delta(finish=given))[0][-2] == Finish(0, expected)


NAMES = st.sampled_from(
    ["annotations", "reasoning_details", "extra_content", "text", "signature", "index", "output"]
)
VALUES = st.recursive(
    st.none() | st.integers(0, 1) | st.sampled_from(["", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(NAMES, VALUES, max_size=3)


@settings(max_examples=60)
@given(st.lists(st.tuples(FIELDS, FIELDS, st.booleans()), min_size=1, max_size=3))
def test_no_field_of_a_remote_breaks_a_reply(steps):
    chunks = []
    for own, of_reply, calls in steps:
        said = {"tool_calls": [own | CALL]} if calls else {"content": "a"}
        chunks.append(event({"choices": [{"delta": own | said}], **of_reply}))
    events, error = read(*chunks)
    assert error is None
    for make, ours in (
        (lambda: ChatEncoder("m", REQUEST, include_usage=True), "choices"),
        (lambda: ResponseEncoder("m", REQUEST, BODY), "output"),
        (lambda: MessagesEncoder("m", REQUEST), "content"),
    ):
        assert make().stream(events).endswith(b"\n\n")
        (encoder := make()).gather(events)
        assert isinstance(json.loads(encoder.gathered())[ours][0], dict)


def test_a_signature_can_set_only_a_providers_own_fields():
    text = Signatures({"role": "user", "thought": 1}, {"c": {"function": 1, "a": 2}}).encode()
    assert Signatures.decode(text, "p") == Signatures({"thought": 1}, {"c": {"a": 2}})
    deep = Signatures({"thought": msgspec.Raw(b"[" * 200 + b"]" * 200)}).encode()
    for damaged in (text[:-8], "tokenrig1.é", deep):
        with pytest.raises(InvalidInput, match="damaged"):
            Signatures.decode(damaged, "p")
