import pytest

from tokenrig.loadtest.rows import Row, Turn

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"default": None}}}]
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


def said(content, role="user"):
    return {"role": role, "content": content}


def share_gpt(*speakers):
    return {
        "conversations": [{"from": who, "value": f"{who}{n}"} for n, who in enumerate(speakers)]
    }


def batch(url="/v1/chat/completions", **body):
    return {"custom_id": "1", "method": "POST", "url": url, "body": body}


@pytest.mark.parametrize(
    "record",
    [
        "hi",
        {"Question": "hi", "answer": "hello", "id": 1},
        {"prompt": None, "text": "hi"},
        {"instruction": "hi", "input": ""},
        {"messages": [said("hi")], "tools": []},
        {"prompt": [said("hi")]},
        [said("hi")],
        {"conversation": [said("hi", "Human") | {"toxic": False}]},
        batch(messages=[said("hi")]),
    ],
)
def test_every_shape_gives_the_same_row_without_a_warning(files, record):
    assert files.rows([record]) == [Row((Turn([said("hi")]),))]
    assert files.notes == []


def test_an_instruction_is_joined_to_its_input(files):
    (row,) = files.rows([{"system": "Be brief", "instruction": "Add", "input": "1, 2"}])
    assert row.turns[0].messages == [said("Be brief", "system"), said("Add\n\n1, 2")]


def test_images_tools_and_history_pass_through(files):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "c"}]}
    messages = [said(IMAGE), call, said("4", "tool") | {"tool_call_id": "c"}]
    record = {"messages": messages, "tools": TOOLS, "tool_choice": "auto", "output_len": 9}
    assert files.rows([record]) == [
        Row((Turn(messages, 9),), {"tools": TOOLS, "tool_choice": "auto"})
    ]


def test_a_reference_answer_is_left_out_with_one_counted_warning(files):
    record = {"messages": [said("hi"), said("hello", "assistant")]}
    assert files.prompts([record] * 3) == ["hi"] * 3
    assert files.noted("left out (3 rows, the first at line 1)")


def test_a_reply_to_be_continued_is_kept(files):
    record = {"messages": [said("hi"), said("Well,", "assistant")], "continue_final_message": True}
    assert files.prompts([record]) == ["Well,"]


def test_messages_are_split_when_asked(files):
    messages = [said("s", "system"), said("a"), said("x", "assistant"), said("b")]
    (row,) = files.rows([{"messages": messages}], by_turn=True)
    assert row.turns == (Turn(messages[:2]), Turn(messages[3:]))


def test_a_conversation_has_a_turn_for_each_human_one(files):
    rows = files.rows([share_gpt("gpt", "human", "gpt", "human"), share_gpt(), share_gpt("gpt")])
    assert rows == [Row((Turn([said("human1")]), Turn([said("human3")])))]
    assert files.noted("before any user turn was left out (line 1)")
    assert files.noted("no prompt was skipped (2 rows")


def test_a_list_of_turns_shares_the_rows_limit(files):
    (row,) = files.rows([{"turns": ["a", "b"], "max_tokens": 5}])
    assert row.turns == (Turn([said("a")], 5), Turn([said("b")], 5))


def test_a_batch_row_keeps_its_body_but_for_the_runs_own_fields(files):
    record = batch(messages=[said("a")], model="m", stream=True, max_tokens=7, vendor={"x": 1})
    assert files.rows([record]) == [Row((Turn([said("a")], 7),), {"vendor": {"x": 1}})]
    assert files.noted("'model' was replaced by the run's")


def test_a_quoted_number_in_a_batch_row_is_sent_as_a_number(files):
    (row,) = files.rows([batch(messages=[said("a")], temperature="0.5")])
    assert row.fields == {"temperature": 0.5}


def test_lengths_alone_make_a_row(files):
    assert files.rows([{"input_length": 9, "output_length": 3}]) == [Row((Turn([], 3, 9),))]


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        ({"max_tokenz": 5, "topic": "law"}, "ignored: 'max_tokenz', 'topic'"),
        ({"max_tokens": 1, "output_len": 2}, "'max_tokens' was used, and not 'output_len'"),
        ({"timestamp": 1}, "Use --trace"),
    ],
)
def test_what_is_not_sent_is_warned_of(files, extra, warning):
    assert files.prompts([{"prompt": "a"} | extra] * 2) == ["a", "a"]
    assert files.noted(warning)


def test_text_endpoints_get_a_conversations_first_turn(files):
    (row,) = files.rows([share_gpt("human", "gpt", "human")], endpoint="completions")
    assert row.turns == (Turn([said("human0")]),)
    assert files.noted("first turn")


@pytest.mark.parametrize(
    ("endpoint", "key", "value"),
    [("completions", "prompt", [1, 2]), ("embeddings", "input", ["a", "b"])],
)
def test_a_list_goes_to_a_text_endpoint_as_it_is(files, endpoint, key, value):
    record = batch(f"/v1/{endpoint}", **{key: value})
    assert files.rows([record], endpoint=endpoint) == [Row((Turn(),), {key: value})]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [said(IMAGE)]},
        {"prompt": "a", "tools": TOOLS},
        {"messages": [said("a"), said("b", "assistant"), said("c")]},
        batch(messages=[said("a")]),
    ],
)
def test_text_endpoints_refuse_what_needs_chat(files, record):
    assert "--endpoint chat" in files.refusal([record], endpoint="completions")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"foo": 1}, "(found 'foo'). Give it one of prompt, "),
        ({"prompt": 7}, "'prompt' is 7"),
        ({"prompt": ["a", "b"]}, "name it 'turns'"),
        ({"prompt": "a", "max_tokens": 0}, "'max_tokens' is 0"),
        ({"prompt": "a", "max_tokens": 1.5}, "whole number"),
        ({"prompt": "a", "max_tokens": True}, "whole number"),
        ({"input_tokens": 10**7 + 1}, "1 to 10,000,000"),
        ({"messages": "hi"}, "not valid JSON"),
        ({"messages": [said("a", "narrator")]}, "message 1 is from 'narrator'"),
        ({"messages": [{"role": "user"}]}, "role and content"),
        (batch("/v1/responses", input="a"), "'/v1/responses'"),
        (batch(model="m"), "'body' has no prompt"),
        (None, "the row is None"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(files, record, cause):
    message = files.refusal(["fine", record])
    assert message.startswith("data.jsonl, line 2: ")
    assert cause in message


@pytest.mark.parametrize(
    "record",
    [
        {"question_id": "f3", "turns": [{"content": "a"}, {"content": "b"}]},
        {"prompt_id": 81, "prompt": ["a", "b"], "reference": []},
        {"prompt_id": 81, "prompt": "['a' 'b']", "reference": "[]"},
        {"id": "0", "data": ["a", "reply", "b", "reply"]},
        {"data": [said("a"), said("reply", "assistant"), said("b")]},
    ],
)
def test_published_conversations_are_read_as_such(files, record):
    expected = [Row((Turn([said("a")]), Turn([said("b")])))] * 2
    assert files.rows([record] * 2) == files.rows([[record] * 2]) == expected


@pytest.mark.parametrize("records", [[{"id": 1, "data": ["a", "b"]}], [{"data": ["a", "b"]}] * 2])
def test_a_list_that_may_be_a_conversation_or_prompts_is_refused(files, records):
    assert "one conversation or separate prompts" in files.refusal(records)
