import pytest

from tokenrig.loadtest.rows import Row, Turn

HI = [{"role": "user", "content": "Hi there"}]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (
            {"instruction": "Who left?", "context": "Ines left.", "response": "Ines"},
            "Who left?\n\nInes left.",
        ),
        ({"instruction": "Who left?", "context": "", "category": "open_qa"}, "Who left?"),
        (
            {"input": "Who left?", "context": "Ines left.", "answers": ["Ines"], "_id": "f3a"}
            | {"length": 3, "dataset": "qasper", "language": "en", "all_classes": None},
            "Ines left.\n\nWho left?",
        ),
        ({"input": "", "context": "A report."}, "A report."),
        ({"question": "Why?", "contexts": ["One.", "Two."]}, "One.\nTwo.\n\nWhy?"),
        ({"prompt": "Ines left. Who left?", "context": "Ines left."}, "Ines left. Who left?"),
    ],
)
def test_a_context_is_sent_with_its_prompt(files, record, prompt):
    assert files.prompts([record]) == [prompt]


@pytest.mark.parametrize(
    ("record", "lost"),
    [
        ({"question": "Who?", "passage": "Ines left."}, "passage"),
        ({"question": "Who?", "choices": {"text": ["Ines", "Ana"]}}, "choices"),
        ({"prompt": "Describe it", "image": "cat.png"}, "image"),
        ({"prompt": "Solve", "expression": "2 + 2"}, "expression"),
        ({"prompt": "Translate", "text": "你好"}, "text"),
        ({"prompt": "Reply", "body": "Dear Ines"}, "body"),
        ({"instruction": "Translate", "source": "The cat sat."}, "source"),
        ({"prompt": "Rate it", "comment": "Too long. " * 30}, "comment"),
        ({"instruction": "Grade it", "student_answer": "Four"}, "student_answer"),
        ({"question": "Why?", "tool_output": "Failed"}, "tool_output"),
        ({"question": "Why?", "references": ["Ines left."]}, "references"),
        ({"instruction": "Expand it", "summary": "Ines left."}, "summary"),
        ({"prompt": "Why?", "metadata": {"doc": "word " * 500}}, "metadata"),
        ({"prompt": "Why?", "metadata": [{"line": "Ines left us."}] * 100}, "metadata"),
        ({"question": "Which?", "choices": ["0", "4", "2", "6"]}, "choices"),
        ({"question": "Which?", "choices": [0, 4, 2, 6]}, "choices"),
        ({"question": "Which?", "endings": ["True", "False"]}, "endings"),
        ({"question": "Which?", "endings": "['0' '4']"}, "endings"),
        ({"question": "Sum it", "table": "1, 2\n3, 4"}, "table"),
        ({"prompt": "Review it", "code": "x = 1"}, "code"),
        ({"instruction": "Be brief", "user": "Who left us?"}, "user"),
        ({"messages": HI, "context": "Ines left."}, "context"),
        ({"messages": [{"role": "system", "content": "A"}, *HI], "system": "Be brief"}, "system"),
        ({"input_tokens": 9, "system": "Be brief"}, "system"),
    ],
)
def test_text_that_would_be_left_out_is_refused(files, record, lost):
    message = files.refusal(["fine", record])
    assert message.startswith(f"data.jsonl, line 2: the text in '{lost}' would not be sent")
    kept = message.partition("--columns")[2].split("'")[-2]
    assert files.rows([record], columns=(kept,)) == files.rows([{kept: record[kept]}])


def test_a_system_message_beside_the_rows_is_not_lost(files):
    assert "'system' is beside the rows" in files.refusal([{"system": "A", "prompts": ["a"]}])


@pytest.mark.parametrize(
    "more",
    [
        {"session_id": "s-1", "subject": "law", "source": "web crawl", "metadata": {"by": "me"}},
        {"best_answer": "A long reply. " * 50, "chosen": HI},
        {"weight": "1,200.5", "seen": "2024-01-31T10:00:00Z", "ok": "TRUE", "extra": "n/a"},
        {"messages": HI},
        {"output": "Hello", "text": "### Instruction: Hi there ### Response: Hello"},
    ],
)
def test_labels_answers_numbers_and_repeats_stop_nothing(files, more):
    assert files.prompts([{"prompt": "Hi there"} | more]) == ["Hi there"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_chosen_columns_are_joined_in_their_order(files, name):
    content = "Ask,Passage,hint,context,system,max_tokens\nWho?,Ines left.,no,no,Be brief,7\n"
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Ines left.\n\nWho?"},
    ]
    for columns in [("passage", "ask"), ("system", "passage", "ask", "max_tokens")]:
        assert files.rows(content, name, columns=columns) == [Row((Turn(messages, 7),))]


def test_a_chosen_column_may_hold_messages_or_a_batch_request(files):
    expected = [Row((Turn(HI),))]
    assert files.rows([{"chat": HI, "hint": "no"}], columns=("chat",)) == expected
    assert files.rows([{"body": {"messages": HI}, "hint": "no"}], columns=("body",)) == expected


def test_a_chosen_column_may_hold_token_ids(files):
    rows = files.rows([{"input_ids": [1, 2]}], columns=("input_ids",), endpoint="completions")
    assert rows == [Row((Turn(),), {"prompt": [1, 2]})]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (("promt",), "line 1: there is no column 'promt' (found 'prompt', 'messages')"),
        (("prompt", "pasage"), "data.jsonl: there is no column 'pasage'"),
        (("prompt", "messages"), "can't be joined"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(files, columns, cause):
    assert cause in files.refusal([{"prompt": "a", "messages": HI}], columns=columns)


@pytest.mark.parametrize(
    "more",
    [
        {"entry_point": "f", "canonical_solution": "return 1", "test": "assert f() == 1"},
        {"code": "def f(): pass", "test_list": ["assert f()"], "test_setup_code": "import os"},
        {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{"relation": "at least"}]},
        {"state": "New South Wales", "hashed_ip": "2f" * 32, "header": {"user-agent": "A b " * 99}},
        {"source": "LMSys Chatbot Arena"},
        {"Source": "https://example.org/a; " * 20},
        {
            "Best Answer": "No",
            "Incorrect Answers": "Yes",
            "Source": "a saying, and a book of 1890.",
        },
        {"user": "bob", "session": "s1", "tenant": "Acme Ltd"},
        {"title": "How do I sort?", "response": "Use the sorted function."},
        {f"label_{number}_name": "a" for number in range(20)},
    ],
)
def test_what_datasets_keep_beside_a_prompt_is_left_out_and_named(files, more):
    assert files.prompts([{"prompt": "Hi there"} | more]) == ["Hi there"]
    assert all(files.noted(repr(key)) for key in more)
