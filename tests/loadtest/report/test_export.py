import csv
import io
import json
import sys
import tracemalloc
from datetime import datetime

import pyarrow.parquet
import pytest

from tests.support.stored_runs import failure, record, store_run
from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.history import History
from tokenrig.loadtest.report.export import export, find_writer
from tokenrig.store.records import CANCELLED, Chunks, Transcript

AWKWARD = '=你好\x00\x1b[2J\x9b\u2028"a,b"\r\n' + "😀" * 40_000


def exported(result, format_name, chunks=False):
    file = io.BytesIO()
    with History() as history:
        export(history, result, find_writer(format_name), file, chunks=chunks)
    return file.getvalue()


def jsonl(result, chunks=False):
    return list(map(json.loads, exported(result, "jsonl", chunks).decode().splitlines()))


def table(result, chunks=False):
    text = exported(result, "csv", chunks).decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline="")))


def parquet(result, chunks=False):
    return pyarrow.parquet.read_table(io.BytesIO(exported(result, "parquet", chunks)))


@pytest.fixture
def mixed():
    chunks = Chunks([1000, 3000, 7000], ["", "hi", ""], ["hm", "", ""], ["", "", "f{}"], [1, 1, 2])
    return store_run(
        [
            record(0, 0, warmup=True),
            record(0, 1.5, chunks=chunks, request_id="r1"),
            failure(1, 2),
            failure(2, 3, CANCELLED, None),
            record(0, 4, texts=(AWKWARD,), level=1),
        ],
        rate=(2, 0.5),
    )


def test_every_request_is_there_with_its_load_and_what_was_said(mixed):
    warm, good, failed, cancelled, later = jsonl(mixed)
    assert (warm["warmup"], cancelled["outcome"], later["rate"]) == (True, CANCELLED, 0.5)
    assert good["started_at"] == "2026-01-01T00:00:01.500000Z"
    assert (good["text"], good["reasoning"], good["tool_calls"]) == ("hi", "hm", "f{}")
    assert good["request_body"] == '{"model":"m"}'
    assert (good["request_id"], good["reply_headers"]) == ("r1", {"x-request-id": "r"})
    assert (good["latency_ms"], failed["latency_ms"], failed["elapsed_ms"]) == (140, None, 5)
    assert failed["error_body"] == "slow down"


def test_chunks_have_their_times_and_sizes(mixed):
    names = ("index", "time_ms", "gap_ms", "tokens", "characters")
    rows = [tuple(row[name] for name in names) for row in jsonl(mixed, chunks=True)]
    assert rows[0] == (0, 100, None, None, 2)
    assert rows[5:8] == [(0, 1, None, 1, 2), (1, 3, 2, 1, 2), (2, 7, 4, 2, 3)]


@pytest.mark.parametrize(
    ("request_", "log"),
    [
        (
            record(0, 1, start_delay_ms=3, wait_ms=2, first_answer_ms=110),
            "due -3, waiting_for_connection -2, sent 0, first_byte 1, first_chunk 100, "
            "first_answer 110, last_chunk 140, end 140",
        ),
        (record(0, 1, chunk_count=None, first_answer_ms=None), "sent 0, first_byte 1, end 140"),
        (failure(0, 1, "connect", elapsed_ms=0, wait_ms=4), "waiting_for_connection -4, end 0"),
    ],
)
def test_the_steps_are_those_that_the_request_reached(request_, log):
    (row,) = jsonl(store_run([request_]))
    assert ", ".join(f"{step['step']} {step['at_ms']:g}" for step in row["steps"]) == log


@pytest.mark.parametrize("chunks", [False, True])
def test_jsonl_and_parquet_are_exact_and_agree(mixed, chunks):
    lines, rows = jsonl(mixed, chunks), parquet(mixed, chunks).to_pylist(maps_as_pydicts="strict")
    for line in lines:
        if not chunks:
            line["started_at"] = datetime.fromisoformat(line["started_at"])
    assert rows == lines
    assert rows[-1]["text"] == AWKWARD


def test_an_empty_run_has_the_same_columns(mixed):
    empty = store_run([])
    assert parquet(empty).schema == parquet(mixed).schema
    assert exported(empty, "csv").decode("utf-8-sig").strip().split(",") == list(jsonl(mixed)[0])


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\n=1", "\u3000＝1", "\ufeff=1", "\tx"]
)
def test_no_text_can_run_as_a_formula(text):
    said = Transcript(text.encode(), error_body=text)
    named = {"request_id": text, "detail": text, "finish_reason": text}
    result = store_run([record(0, 0, texts=(text,), transcript=said, **named)])
    (row,), (chunk,) = table(result), table(result, chunks=True)
    cells = {row[name] for name in (*named, "text", "request_body", "error_body")}
    assert cells == {chunk["text"]} == {f"'{text}"}


def test_csv_is_marked_as_utf8_with_bare_numbers_and_quoted_text():
    written = exported(store_run([record(0, 0, texts=("é;=1",), start_delay_ms=-0.5)]), "csv")
    assert written.startswith(b"\xef\xbb\xbfrun_id,")
    assert b",-0.5," in written
    assert ',"é;=1",'.encode() in written


def test_csv_escapes_control_characters_and_cuts_what_excel_could_not_hold(mixed):
    cell = table(mixed)[-1]["text"]
    assert cell.startswith('\'=你好\\x00\\x1b[2J\\x9b\u2028"a,b"\r\n😀')
    assert cell.endswith("😀[cut]")
    assert 32_760 < len(cell.encode("utf-16-le")) // 2 <= 32_767


@pytest.mark.parametrize("format_name", ["csv", "jsonl", "parquet"])
def test_a_run_is_never_in_memory_whole(format_name, tmp_path):
    said = Transcript(b"x" * 30_000)
    result = store_run([record(n, n, transcript=said) for n in range(3000)])
    write = find_writer(format_name)
    with History() as history, (tmp_path / "out").open("wb") as file:
        tracemalloc.start()
        try:
            export(history, result, write, file)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 3000 * 30_000 * 0.6


def test_without_pyarrow_the_install_line_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "tokenrig.loadtest.report.export_parquet", raising=False)
    with pytest.raises(InvalidInput, match=r'pip install "\.\[parquet\]"'):
        find_writer("parquet")
