import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.protocol.chunks import (
    Chunk,
    MalformedChunk,
    ReportedTimings,
    ReportedUsage,
    ToolCallPart,
    error_message,
    read_chunk,
)


def read(value):
    return read_chunk(json.dumps(value).encode())


@pytest.mark.parametrize(
    ("choice", "chunk"),
    [
        ({"delta": {"role": "assistant", "content": None}}, Chunk()),
        ({"delta": None, "finish_reason": ""}, Chunk()),
        ({"delta": {"content": "a"}, "finish_reason": "stop"}, Chunk("a", finish_reason="stop")),
        ({"message": {"content": "a"}}, Chunk("a")),
        ({"text": "a"}, Chunk("a")),
        ({"delta": {"content": [{"text": "a"}, {"type": "image"}, {"text": "b"}]}}, Chunk("ab")),
        ({"delta": {"refusal": "no"}}, Chunk("no")),
        ({"delta": {"reasoning": "r"}}, Chunk(reasoning="r")),
        ({"delta": {"reasoning": "r", "reasoning_content": "r"}}, Chunk(reasoning="r")),
        ({"delta": {"content": "a"}, "logprobs": [float("-inf")]}, Chunk("a")),
        ({"delta": {"content": "a\ud83d"}}, Chunk("a?")),
    ],
)
def test_each_servers_way_of_saying_it_is_read(choice, chunk):
    assert read({"choices": [choice]}) == chunk


def test_a_character_cut_in_two_does_not_lose_the_chunk():
    assert read_chunk(b'{"choices":[{"text":"a\xe6\xbb"}]}').text == "a\ufffd"


def test_tool_calls_are_read_with_or_without_an_index():
    calls = [
        {"index": 3, "id": "c", "function": {"name": "f", "arguments": ""}},
        {"function": {"arguments": {"n": 7}}},
    ]
    assert read({"choices": [{"delta": {"tool_calls": calls}}]}).tool_calls == (
        ToolCallPart(3, "c", "f", ""),
        ToolCallPart(1, None, "", '{"n":7}'),
    )


def test_counts_that_are_left_out_are_unknown_not_zero():
    usage = {
        "prompt_tokens": 3,
        "completion_tokens": 2.0,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    assert read({"usage": usage}).usage == ReportedUsage(3, 2, 0, 1)
    assert read({"usage": {"prompt_tokens": 3, "completion_tokens": -1}}).usage == ReportedUsage(3)


@pytest.mark.parametrize(
    ("more", "counts"),
    [
        ({"total_tokens": 5}, ReportedUsage(3, 2)),
        ({"total_tokens": 9}, ReportedUsage(3, 6, None, 4)),
        (
            {"total_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}},
            ReportedUsage(3, 2, 4),
        ),
    ],
)
def test_what_only_the_total_counts_is_reasoning_unless_it_is_the_cache(more, counts):
    usage = {"prompt_tokens": 3, "completion_tokens": 2, **more}
    assert read({"usage": usage}).usage == read({"x_groq": {"usage": usage}}).usage == counts


def test_groqs_reason_for_cutting_a_stream_short_is_an_error():
    assert read({"x_groq": {"error": "over_capacity"}}).error == "over_capacity"


def test_only_timings_of_a_known_shape_are_taken():
    ours = {"queue_ms": 1, "prefill_ms": 2.5, "decode_ms": 3}
    assert read({"timings": ours}).timings == ReportedTimings(1, 2.5)
    assert read({"timings": {"prompt_ms": 2}}).timings == ReportedTimings(None, 2)
    for other in ({"total": 2}, {"prefill_ms": -1}, [1]):
        assert read({"timings": other}).timings is None


@pytest.mark.parametrize(
    "value", [{"error": {"message": "x"}}, {"error": "x"}, {"object": "error", "message": "x"}]
)
def test_an_error_in_a_stream_is_read(value):
    assert read(value).error == "x"


def test_a_null_error_is_no_error():
    assert read({"error": None, "choices": [{"text": "a"}]}) == Chunk("a")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"detail":"x"}', "x"),
        (b'[{"error":{"message":"x"}}]', "x"),
        (b'{"error":{"code":5}}', '{"error":{"code":5}}'),
        (b"Bad Gateway\n", "Bad Gateway"),
    ],
)
def test_an_error_body_of_any_shape_gives_a_message(body, message):
    assert error_message(body) == message


@pytest.mark.parametrize("data", [b"", b"hi", b"[]", b'{"choices":5}', b'{"a":' + b"[" * 99999])
def test_what_is_not_a_chunk_is_refused(data):
    with pytest.raises(MalformedChunk):
        read_chunk(data)


names = "choices delta content text usage completion_tokens error message tool_calls function"
values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(names.split()), inner),
    max_leaves=8,
)


@given(values.map(lambda value: json.dumps(value).encode()) | st.binary())
def test_any_input_gives_writable_text_or_our_own_error(data):
    error_message(data).encode()
    try:
        chunk = read_chunk(data)
    except MalformedChunk:
        return
    (chunk.text + chunk.reasoning + (chunk.error or "")).encode()
