import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.protocol.responses.tools import InputReader

SCRAPS = st.sampled_from(
    ['{"input": "', "\\", "u", "d83d", "\\ude00", "\\ud83d", '"', "}", "n", " "]
)


def read(arguments, size):
    reader = InputReader()
    pieces = [reader.feed(arguments[i : i + size]) for i in range(0, len(arguments), size)]
    return [*pieces, reader.feed("", last=True)]


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_the_text_comes_out_as_it_went_in(text, escaped, size):
    assert "".join(read(json.dumps({"input": text}, ensure_ascii=escaped), size)) == text


@given(st.lists(SCRAPS).map("".join), st.sampled_from(["", '{"input":"']), st.integers(1, 9))
def test_anything_gives_whole_characters_however_it_is_split(rest, opening, size):
    whole = "".join(read(opening + rest, 10**6))
    assert "".join(read(opening + rest, size)).encode() == whole.encode()


def test_it_streams():
    assert read('{"input": "ab\\ncd"}', 7) == ["", "ab", "\ncd", ""]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"x": 1, "input": "a"}', "a"),
        ("{}", ""),
        ('{"x": 1, "y": 2}', '{"x": 1, "y": 2}'),
        ('{"input": "cut of', "cut of"),
        ("*** Begin", "*** Begin"),
    ],
)
def test_a_model_that_strays_loses_nothing(arguments, text):
    assert "".join(read(arguments, 3)) == text
