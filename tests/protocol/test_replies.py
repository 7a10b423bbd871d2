import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.core.events import Finish, Logprobs, Text, Timings, TokenLogprob, Usage
from tokenrig.core.reply import Reply
from tokenrig.core.requests import Generation, RawText
from tokenrig.protocol.chat import ChatEncoder
from tokenrig.protocol.completions import CompletionEncoder
from tokenrig.protocol.sse import EventDecoder

USAGE = Usage(3, 2, 1, Timings(0, 1, 2))
HALF_AN_EMOJI = Logprobs(0, TokenLogprob(b"\xf0\x9f", -1.5), (), 0)


def encode(kind, events, *, n=1):
    """The chunks, and the whole reply."""
    encoder = kind("m", Generation((RawText("a"),), n=n, top_logprobs=0), include_usage=False)
    *steps, last = events
    data = b"".join(encoder.stream([event]) for event in steps) + encoder.stream([last, USAGE])
    *chunks, done = EventDecoder().feed(data)
    assert done == b"[DONE]"
    reply = Reply(n)
    reply.add([*events, USAGE])
    return [json.loads(chunk) for chunk in chunks], json.loads(encoder.whole(reply))


@given(st.lists(st.builds(Text, st.integers(0, 1), st.text(min_size=1))))
def test_any_text_comes_through_both_ways_unchanged(texts):
    chunks, whole = encode(ChatEncoder, [*texts, Finish(1, "stop"), Finish(0, "length")], n=2)
    for index, choice in enumerate(whole["choices"]):
        own = [c["choices"][0]["delta"] for c in chunks if c["choices"][0]["index"] == index]
        sent = [text.text for text in texts if text.choice == index]
        assert [delta["content"] for delta in own if "content" in delta] == sent
        assert choice["message"]["content"] == "".join(sent)
        assert ["role" in delta for delta in own] == [True] + [False] * (len(own) - 1)
    assert chunks[0]["choices"][0]["index"] == 0
    if texts and texts[0].choice == 0:
        assert len(chunks) == len(texts) + 2


def test_part_of_a_character_keeps_its_bytes():
    chunks, whole = encode(ChatEncoder, [HALF_AN_EMOJI, Finish(0, "length")])
    for reply in (*chunks, whole):
        (entry,) = reply["choices"][0]["logprobs"]["content"]
        assert (entry["bytes"], entry["top_logprobs"]) == ([240, 159], [])


def test_a_text_completion_spells_out_part_of_a_character():
    _, whole = encode(CompletionEncoder, [HALF_AN_EMOJI, Finish(0, "length")])
    assert whole["choices"][0]["logprobs"]["tokens"] == [r"bytes:\xf0\x9f"]


def test_logprobs_wait_for_the_text_of_their_tokens():
    events = [HALF_AN_EMOJI, HALF_AN_EMOJI, Text(0, "🙂"), Finish(0, "stop")]
    (text, finish), _ = encode(ChatEncoder, events)
    assert len(text["choices"][0]["logprobs"]["content"]) == 2
    assert finish["choices"][0]["logprobs"] is None


@pytest.mark.parametrize(("kind", "key"), [(ChatEncoder, "content"), (CompletionEncoder, "tokens")])
def test_an_empty_reply_has_empty_logprobs(kind, key):
    _, whole = encode(kind, [Finish(0, "stop")])
    assert whole["choices"][0]["logprobs"][key] == []


@pytest.mark.parametrize("kind", [ChatEncoder, CompletionEncoder])
@given(st.lists(st.builds(Text, st.integers(0, 1), st.text(min_size=1), st.booleans())))
def test_texts_give_the_same_chunks_one_by_one_as_together(kind, texts):
    first = kind('a ""model', Generation((RawText("a"),), n=2), include_usage=True)
    second = copy.deepcopy(first)
    assert b"".join(first.stream([text]) for text in texts) == second.stream(texts)
