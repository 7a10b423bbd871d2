import asyncio
import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.smol import SMOL
from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.server.body_reader import decoded, zstd

COMPRESS = {"gzip": gzip.compress, "zstd": zstd.compress}
CHAT = {"model": SMOL, "messages": [{"role": "user", "content": "Grüß dich"}], "max_tokens": 1}
each_coding = pytest.mark.parametrize("coding", COMPRESS)


def read(coding, data, step=2**16, take=bytes):
    async def parts():
        for start in range(0, len(data), step):
            yield data[start : start + step]

    async def pieces():
        return [take(piece) async for piece in decoded(parts(), [coding])]

    return asyncio.run(pieces())


@each_coding
@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.binary(max_size=4), st.sampled_from([1, 2**16, 2**18])), max_size=3),
    st.sampled_from([1, 7, 2**16]),
)
def test_any_frames_are_read_however_they_are_split(coding, frames, step):
    contents = [unit * count for unit, count in frames]
    data = b"".join(map(COMPRESS[coding], contents))
    assert b"".join(read(coding, data, step)) == b"".join(contents)


@each_coding
def test_what_is_cut_off_damaged_or_followed_by_junk_is_refused(coding):
    whole = COMPRESS[coding](b'{"prompt": "a"}')
    for data in (*(whole[:end] for end in range(1, len(whole))), whole + b"junk", b"{}    "):
        with pytest.raises(InvalidInput, match=f"can't be read as {coding}"):
            read(coding, data)


@pytest.mark.parametrize(
    ("coding", "start", "nothing"),
    [
        ("gzip", b"", gzip.compress(b"")),
        ("gzip", gzip.compress(b"")[:10], b"\0\0\0\xff\xff"),
        ("zstd", b"", zstd.compress(b"")),
        ("zstd", b"\x50\x2a\x4d\x18\xff\xff\xff\x7f", b"skipped"),
    ],
    ids=["members", "blocks", "frames", "skippable"],
)
def test_endless_input_that_yields_nothing_is_refused(coding, start, nothing):
    with pytest.raises(InvalidInput, match="far larger than its content"):
        read(coding, start + nothing * 2**18)


@each_coding
def test_a_large_content_is_never_held_whole(coding):
    data = COMPRESS[coding](bytes(2**24))
    tracemalloc.start()
    try:
        assert sum(read(coding, data, take=len)) == 2**24
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("header", "coding"), [("zstd", "zstd"), ("GZip", "gzip"), ("identity, x-gzip", "gzip")]
)
def test_a_compressed_request_is_read_as_the_plain_one(server, header, coding):
    data = COMPRESS[coding](json.dumps(CHAT).encode())
    for path in ("/tokenize", "/v1/messages/count_tokens"):
        answer = server.ask(path, data, {"content-encoding": header})
        assert (answer.status, answer.body) == (200, server.ask(path, CHAT).body)


@each_coding
def test_the_limit_is_on_the_content(server, coding):
    mebibyte, fitting = COMPRESS[coding](b" " * 2**20), Limits().body_bytes // 2**20 - 1
    for count, status in ((fitting, 200), (fitting + 1, 413)):
        data = mebibyte * count + COMPRESS[coding](b'{"prompt": "a"}')
        assert server.ask("/tokenize", data, {"content-encoding": coding}).status == status


@pytest.mark.parametrize("header", ["br", "deflate", "gzip, zstd"])
def test_another_encoding_is_a_415_that_names_ours(server, header):
    answer = server.ask("/v1/chat/completions", CHAT, {"content-encoding": header})
    assert answer.status == 415
    assert "gzip or zstd" in answer.error["message"]
