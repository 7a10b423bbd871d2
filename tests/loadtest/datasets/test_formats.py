import csv
import io
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.core.errors import InvalidInput

LETTERS = st.sampled_from(list("ab é你😀,;\t\"'{[\\|\u2028\n"))
TEXTS = st.text(LETTERS, min_size=1, max_size=12).filter(lambda text: text.strip(" ,;\t\n\u2028"))
ROWS = st.lists(st.tuples(TEXTS, st.integers(1, 5000)), min_size=1, max_size=5)


@st.composite
def savers(draw):
    end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    codec = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    return lambda text: text.replace("\n", end).encode(codec)


def table(rows, delimiter=",", quoting=csv.QUOTE_MINIMAL):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    return out.getvalue()


def pairs(rows):
    return [(row.turns[0].messages[0]["content"], row.turns[0].max_tokens) for row in rows]


@given(
    ROWS,
    savers(),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "My prompts, May\n\n", "Prompts\n"]),
)
def test_a_table_comes_back_as_written(files, rows, save, delimiter, quoting, title):
    text = title + table([("Prompt", "Max Tokens"), *rows], delimiter, quoting)
    assert pairs(files.rows(save(text), "a.csv")) == rows


@given(st.lists(TEXTS, min_size=1, max_size=5), savers(), st.sampled_from(",;\t"))
def test_one_column_comes_back_as_written(files, texts, save, delimiter):
    content = save(table([[text] for text in ["prompt", *texts]], delimiter))
    assert files.prompts(content, "a.csv") == texts


@given(ROWS, savers(), st.booleans(), st.sampled_from([None, 2]), st.booleans())
def test_json_comes_back_as_written(files, rows, save, array, indent, escaped):
    records = [{"prompt": text, "max_tokens": limit} for text, limit in rows]
    values = [records] if array else records
    text = "\n\n".join(json.dumps(v, indent=indent, ensure_ascii=escaped) for v in values)
    assert pairs(files.rows(save(text), "a.json")) == rows


@given(st.lists(TEXTS.filter(lambda text: "\n" not in text), min_size=1), savers())
def test_plain_text_comes_back_as_written(files, texts, save):
    assert files.prompts(save("\n\n".join(texts)), "a.txt") == texts


KEYS = st.sampled_from(
    [
        *("prompt", "messages", "conversations", "turns", "body", "url", "input", "instruction"),
        *("system", "role", "content", "from", "value", "tools", "stop", "seed", "logprobs"),
        *("max_tokens", "input_length", "hash_ids", "timestamp", "date", "data", "type"),
        *("context", "contexts", "block_size", "parent_chat_id", "columns", "0", "answer"),
    ]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats()
WORDS = st.sampled_from(["", "user", "gpt", "1,5", "[1]", "{}", "\ud800", "9:00:00", "2024-1-1"])
VALUES = st.recursive(
    LEAVES | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(
    st.dictionaries(KEYS, VALUES, max_size=4) | VALUES,
    st.sampled_from(["chat", "completions", "embeddings"]),
    st.booleans(),
)
def test_any_record_is_sendable_or_refused_by_name(files, record, endpoint, timed):
    try:
        rows = files.rows([record], endpoint=endpoint, timed=timed)
    except InvalidInput as error:
        outcome = b"data.jsonl" in error.message.encode()
    else:
        outcome = len(msgspec.msgpack.decode(msgspec.msgpack.encode(rows))) == len(rows) > 0
    assert outcome


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSON", '{"prompt": "a"}\n{"prompt": "b"}'),
        ("a.jsonl", '["a", "b"]'),
        ("a.json", '{"data": [{"text": "a"}, {"text": "b"}]}'),
        ("a.jsonl", '```json\n// mine\n{"prompt": "a"}\n  # more\n{"prompt": "b"}\n```'),
        ("a.csv", '{"prompt": "a"}\n{"prompt": "b"}'),
        ("a.txt", '{"prompt": "a"}\n{"prompt": "b"}'),
        ("a.txt", "prompt\tmax_tokens\na\t1\nb\t2"),
        ("a.tsv", "id,prompt\n1,a\n2,b"),
        ("a", "id,prompt\n1,a\n2,b"),
        ("a", "a\nb"),
    ],
)
def test_the_content_decides_where_the_name_does_not(files, name, content):
    assert files.prompts(content, name) == ["a", "b"]


@pytest.mark.parametrize("line", ["Question, anyone?", '{"a": 1} is what?', "[INST] hi", "time"])
def test_a_prompt_that_resembles_another_format_stays_a_prompt(files, line):
    assert files.prompts(f"{line}\nnext\n", "a.txt") == [line, "next"]


@pytest.mark.parametrize("broken", ['{"prompt": "a"', '{"prompt": "a}', "{'prompt': 1}", "oops"])
def test_broken_json_is_reported_by_its_line(files, broken):
    good = '{"prompt": "a"}\n'
    message = files.refusal(f"{good * 30}{broken}\n{good}")
    assert message.startswith("data.jsonl, line 31: the row is not valid JSON")


def test_a_trailing_comma_is_named(files):
    assert "a comma comes before the closing bracket" in files.refusal('{"prompt": "a", }\n')


def test_an_array_that_is_cut_short_is_refused(files):
    assert "never ends" in files.refusal('[{"prompt": "a"},\n')


def test_lines_of_lists_are_not_run_together(files):
    assert '{"turns"' in files.refusal([["a", "b"], ["c"]])


def test_an_array_on_one_line_may_be_larger_than_a_row(files):
    texts = [letter * 2**20 for letter in "abcdefghijklmnopqr"]
    assert files.prompts(json.dumps(texts), "a.json") == texts


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.txt", "a\n%s\n"), ("a.csv", "id,prompt\n1,%s\n"), ("a.jsonl", '"a"\n"%s"\n')],
)
def test_a_row_over_16_mib_is_refused(files, name, form):
    assert "line 2: the row is over 16 MiB" in files.refusal(form % ("x" * 17 * 2**20), name)


def test_the_limit_on_a_row_can_be_raised(files, monkeypatch):
    text = "x" * 17 * 2**20
    monkeypatch.setenv("TOKENRIG_ROW_MIB", "18")
    assert files.prompts(f"id,prompt\n1,{text}\n", "a.csv") == [text]
    monkeypatch.setenv("TOKENRIG_ROW_MIB", "18MiB")
    assert "TOKENRIG_ROW_MIB must be a whole number" in files.refusal("a", "a.txt")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" * 70 + "]" * 70, "nested more than 64"),
        ("[" * 9000 + "]" * 9000, "nested more than 64"),
        ('["\\ud83d"]', "half a character"),
        (f"[{2**70}]", "64 bits"),
        ("[Infinity]", "infinite"),
    ],
    ids=["deep", "deeper", "surrogate", "huge", "infinite"],
)
def test_what_could_not_be_sent_is_refused(files, value, cause):
    assert cause in files.refusal(f'{{"prompt": "a", "tools": {value}}}')
