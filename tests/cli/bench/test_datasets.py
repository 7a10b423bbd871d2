import json

import pytest

import tokenrig
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.workload.dataset_cache import write_dataset_cache


def sent(server):
    return [request.body["messages"][-1]["content"] for request in server.requests]


def test_text_is_left_out_only_when_columns_are_chosen(bench, serve, tmp_path):
    (tmp_path / "data").mkdir()
    for number in (1, 2):
        row = {"question": f"Who {number}?", "passage": "Ines left."}
        (tmp_path / "data" / f"{number}.jsonl").write_text(json.dumps(row))
    server = serve()
    code, _, errors = bench(server.url, "--dataset data")
    assert (code, server.requests) == (2, [])
    assert "data/1.jsonl, line 1: the text in 'passage' would not be sent" in errors
    bench(server.url, "--dataset data --columns passage,question --requests 2")
    tokenrig.bench(server.url, dataset="data", columns=["question"], requests=1)
    assert sent(server) == ["Ines left.\n\nWho 1?", "Ines left.\n\nWho 2?", "Who 1?"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--columns a", "needs --dataset or --trace"), ("--dataset x --columns a,,b", "each column")],
)
def test_columns_that_can_do_nothing_are_refused(bench, serve, options, cause):
    code, _, errors = bench(serve().url, options)
    assert code == 2
    assert cause in errors


def test_prompts_of_a_bailian_trace_share_whole_blocks_of_16_words(bench, serve, tmp_path):
    rows = [
        {"parent_chat_id": -1, "timestamp": at, "input_length": 40, "hash_ids": ids}
        for at, ids in [(61.1, [0, 1, 2]), (61.2, [0, 1, 3])]
    ]
    (tmp_path / "trace.json").write_text(json.dumps(rows))
    server = serve()
    bench(server.url, "--trace trace.json")
    first, second = (prompt.split() for prompt in sent(server))
    assert (len(first), len(second), first[:32]) == (40, 40, second[:32])
    assert first[32] != second[32]


def test_a_file_keeps_the_digest_that_stored_runs_have(tmp_path):
    def digest(block_tokens):
        row = Row((Turn([], 4, 700, (0, 9), block_tokens),), {"seed": 1}, 2.5)
        return write_dataset_cache(tmp_path, [row]).digest

    assert digest(512) == "f52b874e1bb64fcc" != digest(16)
