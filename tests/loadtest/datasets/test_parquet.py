import io
import sys

import pytest

from tokenrig.loadtest.rows import Row, Turn

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def saved(**columns):
    out = io.BytesIO()
    parquet.write_table(pyarrow.table(columns), out)
    return out.getvalue()


def test_the_nulls_that_fill_structs_are_removed(files):
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c"}]},
        {"role": "user", "content": parts[:1]},
    ]
    content = saved(messages=[messages] * 2, max_tokens=[8.0, float("nan")])
    assert files.rows(content, "a.parquet") == [Row((Turn(messages, 8),)), Row((Turn(messages),))]


def test_other_columns_are_named_and_not_read(files):
    assert files.prompts(saved(prompt=[b"hi"], image=[b"\xff"]), "a") == ["hi"]
    assert files.noted("ignored: 'image'")


def test_text_in_another_column_is_not_lost(files):
    content = saved(question=["Why?"], choices=[["rain", "sun"]], context=["It rained."])
    assert "the text in 'choices' would not be sent" in files.refusal(content, "a.parquet")
    assert files.prompts(content, "a.parquet", columns=("choices",)) == ["rain\nsun"]


@pytest.mark.parametrize("kind", [pyarrow.timestamp("ns", "Asia/Tokyo"), pyarrow.duration("ns")])
def test_typed_times_are_read(files, kind):
    content = saved(timestamp=pyarrow.array([1, 61_500_000_001], kind))
    assert files.times(content, "a.parquet") == [0, 61.5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved(prompt=[b"fine", b"\xff"]), "row 2: 'prompt' holds bytes"),
        (saved(foo=[1]), "row 1: the row has no prompt (found 'foo')"),
        (saved(prompt=["a"])[:-9], "cannot be read as Parquet"),
        (b"prompt\nhi\n", "not a Parquet file"),
    ],
    ids=["bytes", "no-prompt", "cut-short", "text"],
)
def test_a_bad_file_is_refused(files, content, cause):
    assert cause in files.refusal(content, "a.parquet")


def test_without_pyarrow_the_install_line_is_given(files, monkeypatch):
    content = saved(prompt=["a"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert 'pip install ".[parquet]"' in files.refusal(content, "a.parquet")
