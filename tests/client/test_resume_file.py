import contextlib
import errno
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenrig
from tests.client.rig import GREEDY, echo
from tokenrig import TokenrigError
from tokenrig.client.resume_file import open_resume_file

WORDS = ["a", "满\u2028\n", "b"]
# As the first release wrote it. Every later one must read it.
RELEASED = (
    '{"kind":"tokenrig batch","format":1,"model":"m","settings":{},"options":{"seed":1}}\n'
    '{"index":1,"input":"","error":{"status":500,"code":null,"message":"no"}}\n'
    '{"index":0,"input":"049dd18e23fe46f66e178111bdb00acf","reply":{"choices":[{"text":"满",'
    '"reasoning":"","tool_calls":[{"id":"c","name":"f","arguments":"{}"}],"finish_reason":"stop",'
    '"stop_reason":null,"refused":false,"logprobs":null}],"usage":{"input_tokens":2,'
    '"output_tokens":1,"cached_tokens":null,"timings":null,"reasoning_tokens":null}}}\n'
).encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "replies.jsonl"


def read(path, model="m", options=None, conversations=WORDS):
    with open_resume_file(path, model, {}, options or {"seed": 1}, conversations) as resume_file:
        return resume_file.replies


def test_replies_come_back_whole(client, path):
    options = GREEDY | {"n": 2, "logprobs": True, "top_logprobs": 1, "resume": path}
    first = client.chat_batch("tiny", WORDS, **options)
    again = client.chat_batch("tiny", WORDS, **options)
    assert again == first
    assert again[1].choices[1].logprobs[0].top_logprobs[0].token


@pytest.mark.parametrize(
    "data",
    [
        RELEASED,
        RELEASED.rstrip(),
        b"\xef\xbb\xbf" + RELEASED.replace(b"\n", b"\r\n\r\n"),
        RELEASED + bytes(100),
    ],
)
def test_a_released_file_is_read_also_as_editors_and_crashes_leave_it(path, data):
    path.write_bytes(data)
    assert read(path)[0].tool_calls[0].name == "f"
    assert path.read_bytes().endswith(b"\n")
    assert list(read(path)) == [0]


def test_a_file_cut_at_any_byte_keeps_its_whole_lines(path):
    for length in range(len(RELEASED)):
        path.write_bytes(RELEASED[:length])
        assert len(read(path)) == (length == len(RELEASED) - 1)
        assert RELEASED.startswith(path.read_bytes())
        assert path.read_bytes().endswith(b"\n")


@settings(max_examples=60)
@given(st.integers(0, len(RELEASED)), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_read_or_refused_unchanged(tmp_path_factory, place, noise):
    path = tmp_path_factory.mktemp("damaged") / "replies.jsonl"
    path.write_bytes(data := RELEASED[:place] + noise + RELEASED[place:])
    with contextlib.suppress(TokenrigError):
        assert set(read(path)) <= {0}
        # Reading it may end its last line, or drop that line if it is torn.
        assert path.read_bytes() in (data, data + b"\n", data[: data.rindex(b"\n") + 1])
        return
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("data", "changes", "words"),
    [
        (RELEASED, {"model": "n"}, "for model='m', and this batch has model='n'"),
        (RELEASED, {"options": {"seed": 1, "top_p": 0.5}}, "top_p=None"),
        (RELEASED, {"conversations": WORDS[::-1]}, "line 3, answers another conversation"),
        (RELEASED.replace(b'"format":1', b'"format":2'), {}, "newer tokenrig"),
        (RELEASED.replace(b'"index":1', b'"index'), {}, "line 2, can't be read"),
        (b'{"prompt": "my dataset"}\n', {}, "not a batch's file"),
        (RELEASED.replace(b"\n", b"\r"), {}, "not a batch's file"),
        (b"my notes", {}, "not a batch's file"),
    ],
)
def test_another_batchs_file_is_refused_and_left_alone(path, data, changes, words):
    path.write_bytes(data)
    with pytest.raises(TokenrigError, match=words):
        read(path, **changes)
    assert path.read_bytes() == data


def test_the_same_name_for_other_weights_is_another_batch(in_process, tiny, path):
    in_process.chat_batch("tiny", WORDS, max_tokens=1, resume=path)
    other = tokenrig.Client({"models": {"tiny": {"source": "./other.gguf"}}})
    with other, pytest.raises(TokenrigError, match="for source="):
        other.chat_batch("tiny", WORDS, max_tokens=1, resume=path)


def test_a_file_without_replies_is_begun_again_and_holds_no_key(path):
    read(path)
    assert read(path, options={"extra": {"key": "sk-secret"}}) == {}
    assert (path.read_text().count("\n"), "sk-secret" in path.read_text()) == (1, False)


def test_a_full_disk_stops_the_batch_and_loses_no_reply(remote, path, monkeypatch, caplog):
    def write(descriptor, data, write=os.write):
        if b'"index":1' in data:
            raise OSError(errno.ENOSPC, "No space left")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write)
    remote.script = echo
    with tokenrig.Client(url=remote.url) as client:
        *replies, unsent = client.chat_batch("m", WORDS, resume=path, concurrency=1)
        with pytest.raises(TokenrigError, match="No such file"):
            client.chat_batch("m", WORDS, resume=path.parent / "absent/replies.jsonl")
    assert [reply.text for reply in replies] == WORDS[:2]
    assert "No space left" in str(unsent)
    assert "only in the result" in caplog.text
    assert len(remote.requests) == 2
