import pytest


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nid;prompt\n1;a, b\n2;c\n",
        'Export of May,,\n,,\nid, PROMPT ,\n1,"a, b",\n,,\n\n2,c,\n',
        'Date,2024-05-01\n\n,prompt\n0,"a, b"\n1,c\n',
        'id, prompt\n1, "a, b"\n2, c\n',
        'prompt,id\n"a, b",1,\nprompt,id\nc,2,\nTotal,3\n',
        'Export, May\nid,text\n1,"a, b"\n2,c\n',
        "```csv\nprompt\na, b\nc\n```\n",
        'prompts\n"a, b"\nc',
        'Question\n\nprompt,max_tokens\n"a, b",5\nc,5\n',
        'id,prompt,\nx,"a, b",0\ny,c,1\n',
        "Input\nprompt\na, b\nc\n",
        "Prompt;;\n;;\nid;prompt;max_tokens\n1;a, b;5\n2;c;6\n;Total;11\n",
    ],
)
def test_an_untidy_table_gives_the_same_prompts(files, content):
    assert files.prompts(content, "a.csv") == ["a, b", "c"]


def test_a_title_is_warned_of(files):
    files.rows("My file\nprompt\nhi\n", "a.csv")
    assert files.noted("taken for a title (line 1)")


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Go," she said', "b"],
        ['"To be', "b"],
        ['"To be', '"Go" or "stay"', "c"],
        ['"Explain', 'size is 5"'],
        ["a", '"To be'],
    ],
)
@pytest.mark.parametrize("form", ["%s\t7", "7\t%s"])
def test_a_tsv_that_quotes_nothing_keeps_its_quotes(files, prompts, form):
    header = (form % "prompt").replace("7", "max_tokens")
    rows = files.rows("\n".join([header, *(form % text for text in prompts)]), "a.tsv")
    assert [(row.turns[0].messages[0]["content"], row.turns[0].max_tokens) for row in rows] == [
        (text, 7) for text in prompts
    ]


def test_a_tsv_of_one_column_keeps_an_open_quote(files):
    assert files.prompts('prompt\n"To be\nb\n"Go" now\n', "a.tsv") == ['"To be', "b", '"Go" now']


def test_a_quoted_cell_of_a_tsv_may_hold_tabs_and_lines(files):
    assert files.prompts('id\tprompt\n1\t"if a:\n\tb"\n', "a.tsv") == ["if a:\n\tb"]
    assert "line 2: a quote is not closed" in files.refusal('id\tprompt\n1\t"cut\nshort', "a.tsv")


def test_one_column_keeps_its_commas_and_quotes(files):
    lines = ["input, output, time", "x; y", '"Go," she said', ' say "hi" ']
    assert files.prompts("\n".join(["prompt", *lines]), "a.csv") == lines
    assert files.notes == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,prompt\n1,fine\n2,Hello, world\n", "line 3: the row has 3 cells and the header 2"),
        ("prompt,,\nHello, world,\n", "line 2: the row has 3 cells"),
        ("prompt,category\nHello, world,\n", "line 2: the row has 3 cells"),
        ("prompt,max_tokens\nHello, world\n", "line 2: 'max_tokens' is ' world'"),
        ('prompt,id\n"two\nlines",1\n"open,2\nnext,3\n', "line 4: a quote is not closed"),
        ('prompt\n"open\nnext\n"quoted"\n', "line 2: a quote is not closed"),
        ("prompt,Prompt\na,b\n", "line 1: there are two columns"),
        ("foo,bar\n1,2\n", "opens with 'foo,bar'"),
        ("sentence,kind\nWhy?,question\nHi,text\n", "no header names a column"),
        ("prompt\n", "has no rows"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(files, content, cause):
    assert cause in files.refusal(content, "a.csv")


def test_cells_become_messages_and_typed_fields(files):
    content = (
        "messages;Temperature;ignore_eos;stop;tools\n"
        '"[{""role"": ""user"", ""content"": ""hi""}]";0,5;TRUE;"[""x""]";\n'
    )
    (row,) = files.rows(content, "a.csv")
    assert row.turns[0].messages == [{"role": "user", "content": "hi"}]
    assert row.fields == {"temperature": 0.5, "ignore_eos": True, "stop": ["x"]}


@pytest.mark.parametrize(
    ("cell", "limit"),
    [("1200.0", 1200), ('"1,200"', 1200), ("1 200", 1200), ("n/a", None), ("８．０", 8)],
)
def test_a_length_is_read_as_spreadsheets_write_it(files, cell, limit):
    assert files.rows(f"prompt,max_tokens\na,{cell}\n", "a.csv")[0].turns[0].max_tokens == limit


@pytest.mark.parametrize("cell", ["1.000", "1,000"])
def test_thousands_are_not_guessed(files, cell):
    assert "Write 1000 or 1." in files.refusal(f"prompt;max_tokens\na;{cell}\n", "a.csv")
