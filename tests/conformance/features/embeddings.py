"""Embeddings."""

import base64
import math
import struct

import pytest

from tests.conformance.features.row import feature, refusal


@feature
def embeddings(subject):
    """Embeddings: batched, float and base64"""
    texts = ["a cat", "the market fell again today", "a cat"]
    reply = subject.embed(texts, encoding_format="float")
    first, other, again = (row.embedding for row in reply.data)
    assert [row.index for row in reply.data] == [0, 1, 2]
    assert math.hypot(*first) == pytest.approx(1, abs=0.01)
    assert first == pytest.approx(again, abs=0.01)
    assert first != pytest.approx(other, abs=0.01)
    alone = subject.embed(texts[1], encoding_format="base64")
    packed = base64.b64decode(alone.data[0].embedding)
    assert struct.unpack(f"<{len(other)}f", packed) == pytest.approx(other, abs=0.01)
    assert reply.usage.total_tokens > alone.usage.prompt_tokens > 0


@feature
def embedded_tokens(subject):
    """Embeddings of token ids, with `allow_token_ids` on a model of this machine"""
    reply = subject.embed([[5, 6, 7], [8, 9]])
    assert reply.data[0].embedding != reply.data[1].embedding
    assert reply.usage.prompt_tokens == 5


@feature
def dimensions(subject):
    """`dimensions`"""
    start = subject.embed("a cat").data[0].embedding[:8]
    expected = [value / math.hypot(*start) for value in start]
    assert subject.embed("a cat", dimensions=8).data[0].embedding == pytest.approx(
        expected, abs=0.02
    )


@feature
def wrong_task(subject):
    """A 400 for chat on an embedding model, and the reverse"""
    assert refusal(subject.chat, model="embed").code == "wrong_task"
    assert refusal(subject.embed, "a", model="chat").code == "wrong_task"
