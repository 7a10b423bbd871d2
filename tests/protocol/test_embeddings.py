import base64
import json
import math
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.events import Vectors
from tokenrig.core.limits import Limits
from tokenrig.core.requests import RawText, TokenIds
from tokenrig.protocol.body import BodyDecoder
from tokenrig.protocol.embeddings import EmbeddingRequest, encode_vectors


def embedding(**fields):
    body, extra = BodyDecoder(64).decode(json.dumps(fields).encode(), EmbeddingRequest)
    return body.embedding(Limits(embedding_inputs=3), extra)


def vectors(*rows):
    return Vectors([struct.pack(f"<{len(row)}f", *row) for row in rows], 7)


def reply(given, encoding, model="m"):
    return json.loads(b"".join(encode_vectors(model, given, encoding)))


@pytest.mark.parametrize(
    ("given", "inputs"),
    [
        ("a", (RawText("a"),)),
        (["a", "b"], (RawText("a"), RawText("b"))),
        ([1, 2, 3, 4], (TokenIds((1, 2, 3, 4)),)),
        ([[1], [2, 3]], (TokenIds((1,)), TokenIds((2, 3)))),
    ],
)
def test_input_takes_all_four_of_openais_forms(given, inputs):
    assert embedding(input=given).inputs == inputs


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": ["a", ""]}, "Input 1 is empty"),
        ({"input": []}, "input"),
        ({"input": [[]]}, "input|Input 0"),
        ({"input": ["a", 1]}, "mixes"),
        ({"input": ["a"] * 4}, "embedding_inputs"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_a_bad_request_is_refused_by_name(fields, words):
    with pytest.raises(InvalidInput, match=words):
        embedding(**fields)


def test_base64_is_little_endian_float32():
    assert reply(vectors([1.0]), "base64", model="[]") == {
        "object": "list",
        "data": [{"object": "embedding", "index": 0, "embedding": "AACAPw=="}],
        "model": "[]",
        "usage": {"prompt_tokens": 7, "total_tokens": 7},
    }


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_both_encodings_give_every_float32_back(row):
    assert reply(vectors(row), "float")["data"][0]["embedding"] == row
    packed = reply(vectors(row), "base64")["data"][0]["embedding"]
    assert base64.b64decode(packed) == vectors(row).rows[0]


def test_a_large_reply_comes_in_small_pieces():
    rows = [[float(index)] * 4096 for index in range(50)]
    assert len(list(encode_vectors("m", vectors(*rows), "float"))) > 10
    data = reply(vectors(*rows), "float")["data"]
    assert [(item["index"], item["embedding"]) for item in data] == list(enumerate(rows))


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_vector_that_is_not_finite_is_an_error_before_anything_is_written(value):
    with pytest.raises(TokenrigError, match="input 1 a vector that is not finite"):
        encode_vectors("m", vectors([1.0, 2.0], [1.0, value]), "float")
