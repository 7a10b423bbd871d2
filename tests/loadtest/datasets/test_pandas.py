"""The samples are what pandas 3.1 wrote."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.loadtest.datasets.literals import read_literal
from tokenrig.loadtest.rows import Row, Turn

FIRST = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": 'It\'s "é"\nok'}]
SECOND = [{"role": "user", "content": "Hi"}]
SAVED = {
    "default.csv": (
        ",messages,max_tokens\n0,\"[{'role': 'system', 'content': 'Be brief'}, {'ro"
        "le': 'user', 'content': 'It\\'s \"\"é\"\"\\nok'}]\",8.0\n1,\"[{'role': 'user', 'c"
        "ontent': 'Hi'}]\",\n"
    ),
    "from_parquet.csv": (
        ",messages,max_tokens\n0,\"[{'role': 'system', 'content': 'Be brief'}\n {'ro"
        "le': 'user', 'content': 'It\\'s \"\"é\"\"\\nok'}]\",8.0\n1,\"[{'role': 'user', 'c"
        "ontent': 'Hi'}]\",\n"
    ),
    "as_prompt.csv": (
        "prompt,max_tokens\n\"[{'role': 'system', 'content': 'Be brief'}, {'role': "
        "'user', 'content': 'It\\'s \"\"é\"\"\\nok'}]\",8.0\n\"[{'role': 'user', 'content'"
        ": 'Hi'}]\",\n"
    ),
    "default.json": (
        '{"messages":{"0":[{"role":"system","content":"Be brief"},{"role":"user",'
        '"content":"It\'s \\"\\u00e9\\"\\nok"}],"1":[{"role":"user","content":"Hi"}]},'
        '"max_tokens":{"0":8.0,"1":null}}'
    ),
    "index.json": (
        '{"0":{"messages":[{"role":"system","content":"Be brief"},{"role":"user",'
        '"content":"It\'s \\"\\u00e9\\"\\nok"}],"max_tokens":8.0},"1":{"messages":[{"r'
        'ole":"user","content":"Hi"}],"max_tokens":null}}'
    ),
    "split.json": (
        '{"columns":["messages","max_tokens"],"index":[0,1],"data":[[[{"role":"sy'
        'stem","content":"Be brief"},{"role":"user","content":"It\'s \\"\\u00e9\\"\\no'
        'k"}],8.0],[[{"role":"user","content":"Hi"}],null]]}'
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_what_pandas_saves_is_read(files, name):
    assert files.rows(SAVED[name], name) == [Row((Turn(FIRST, 8),)), Row((Turn(SECOND),))]
    assert files.notes == []


def test_a_series_is_a_list_of_prompts(files):
    assert files.prompts('{"0":"a","1":"b"}', "a.json") == ["a", "b"]


@pytest.mark.parametrize("shape", ["columns", "index", "data"])
def test_a_table_in_one_object_may_be_larger_than_a_row(files, monkeypatch, shape):
    monkeypatch.setenv("TOKENRIG_ROW_MIB", "1")
    texts = [letter * 2**19 for letter in "abcdefghij"]
    rows = [{"prompt": text, "max_tokens": 123} for text in texts]
    table = {
        "columns": {name: dict(enumerate(row[name] for row in rows)) for name in rows[0]},
        "index": dict(enumerate(rows)),
        "data": {"data": rows},
    }[shape]
    turns = [row.turns[0] for row in files.rows(json.dumps(table), "a.json")]
    assert turns == [Turn([{"role": "user", "content": text}], 123) for text in texts]


def test_columns_of_different_rows_are_not_paired(files):
    table = {"prompt": {"0": "a", "1": "b"}, "max_tokens": {"0": 1, "2": 3}}
    assert "row 2: the columns do not list the same rows" in files.refusal([table])


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    )
)
def test_what_python_prints_comes_back(value):
    assert read_literal(repr([value, None])) == [value, None]


@pytest.mark.parametrize(
    ("printed", "value"),
    [
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[ 0  1 10]", [0, 1, 10]),
        ("[{'a': array(['x'], dtype='<U1'), 'b': np.float64(1.)}]", [{"a": ["x"], "b": 1}]),
    ],
)
def test_what_numpy_prints_comes_back(printed, value):
    assert read_literal(printed) == value


def test_an_array_that_numpy_shortened_is_refused(files):
    assert "not valid JSON" in files.refusal("input_length,hash_ids\n9,[0 1 ... 8 9]\n", "a.csv")
