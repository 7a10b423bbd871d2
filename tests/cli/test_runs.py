import contextlib
import errno
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest

from tests.support.server import TOKENRIG, wait_until
from tests.support.stored_runs import failure, record, store_run
from tokenrig.cli.main import main
from tokenrig.loadtest.history import History
from tokenrig.loadtest.result import Result
from tokenrig.store.database import Database
from tokenrig.store.records import Transcript
from tokenrig.store.runs import RunStore
from tokenrig.store.tables import runs as runs_table

ESCAPE = "\x1b[2J\x9b"


class Ran(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def runs(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tokenrig", "runs", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def going(home, monkeypatch):
    """A run whose tester is alive, and the store that it writes to."""
    monkeypatch.setattr(History, "_result", lambda _, run: Result.from_json(run.document))
    result = msgspec.structs.replace(steady(), status="running")
    with contextlib.closing(Database(home)) as database:
        store = RunStore(database)
        with database.transaction() as connection:
            connection.execute(runs_table.update().values(status="running"))
        store.set_result(result.id, result.status, result.to_json())
        yield result, store


def steady(ttft_ms=100, count=60, **settings):
    return store_run([record(n, n, ttft_ms + n % 3) for n in range(count)], **settings)


def test_the_list_is_newest_first_with_settings_and_totals(runs):
    assert "no runs yet" in runs("list").out
    assert json.loads(runs("list", "--json", "-").out) == []
    old, new = steady(), store_run([record(0, 0), failure(1, 1)], name="测试", rate=(2.5,))
    first, second = json.loads(runs("list", "--json", "-").out)
    assert (first["id"], first["name"], first["status"]) == (new.id, "测试", "completed")
    assert (first["rate"], first["requests"]) == ([2.5], {"ok": 1, "failed": 1, "cancelled": 0})
    assert (second["id"], second["output_tokens"]) == (old.id, 300)
    row = runs("list").out.splitlines()[1]
    assert row.split() == [new.id, "completed", "2.5/s", "1", "1", "m", "测试"]


def test_show_gives_the_result_document_exactly_or_every_statistic(runs):
    result = Result.from_json(steady().to_json())
    assert runs("show", "last", "--json", "-") == (0, result.to_json(), "")
    assert "p99.9" in runs("show", result.id, "--json", "r.json").out
    assert Path("r.json").read_text() == result.to_json()


def test_one_request_is_shown_with_its_steps_and_chunks(runs):
    store_run([record(0, 0, texts=("warm",), warmup=True), record(0, 1), failure(1, 2)])
    shown = " ".join(runs("show", "last", "--request", "0:0").out.split())
    for words in ('{"model":"m"}', "x-request-id: r", "100.000 ms first chunk", '10.000 - 2 " a"'):
        assert words in shown
    assert "Error body\n  slow down" in runs("show", "last", "--request", "1").out
    warm = json.loads(runs("show", "last", "--request", "0:w0", "--json", "-").out)
    assert warm["request"]["text"] == warm["chunks"][0]["text"] == "warm"


@pytest.mark.parametrize(
    "command",
    [
        "list",
        "show last",
        "show last --request 0:0",
        "compare {first} last",
        "export last",
        "export last --chunks --format jsonl",
    ],
)
def test_stored_text_cannot_command_the_terminal(runs, command):
    first = steady()
    said = Transcript(ESCAPE.encode(), {ESCAPE: ESCAPE}, ESCAPE)
    request = record(0, 0, texts=(ESCAPE,), transcript=said, request_id=ESCAPE)
    store_run([request], name=ESCAPE, model=ESCAPE, prompt=ESCAPE, warnings=[ESCAPE])
    shown = runs(*command.format(first=first.id).split()).out
    assert "[2J" in shown
    assert not {"\x1b", "\x9b"} & set(shown)


def test_a_regression_fails_only_when_asked_and_past_the_tolerance(runs):
    pair = ("compare", steady().id, steady(150, model="other").id)
    plain, gated = runs(*pair), runs(*pair, "--fail-on-regression", "--json", "-")
    assert (plain.code, gated.code) == (0, 1)
    (row,) = (line for line in plain.out.splitlines() if line.startswith("TTFT p50"))
    assert row.split()[3:6] + row.split()[-1:] == ["101.0", "151.0", "+49.5%", "worse"]
    assert 'model: "m" -> "other"' in plain.out
    assert "TTFT p50 ms went from 101.0 to 151.0" in json.loads(gated.out)["failures"][0]
    assert "Failed: At 1 user" in gated.err
    assert runs(*pair, "--fail-on-regression", "--tolerance", "60%").code == 0


def test_a_regression_is_not_judged_between_different_workloads(runs):
    pair = ("compare", steady(input_tokens=128, seed=1).id, steady(input_tokens=16, seed=2).id)
    gated = runs(*pair, "--fail-on-regression")
    assert (gated.code, gated.out, runs(*pair).code) == (2, "", 0)
    assert "different workloads (input_tokens: 128 -> 16)" in gated.err


def test_runs_too_short_to_compare_do_not_pass(runs):
    ran = runs("compare", steady(count=4).id, steady(count=4).id, "--fail-on-regression")
    assert ran.code == 1
    assert "at least 10 requests" in ran.out


def test_reports_go_to_the_runs_id_or_where_told(runs):
    a, b = steady(), steady(150)
    assert runs("report", "last").out == f"Wrote {b.id}.html.\n"
    assert runs("report", "last", "--html", "-").out.lower().startswith("<!doctype html>")
    assert runs("compare", a.id, b.id, "--html", "both.html").code == 0
    assert a.id in Path("both.html").read_text()
    assert a.id not in Path(f"{b.id}.html").read_text()


@pytest.mark.parametrize(
    ("options", "name", "opening"),
    [
        ("-o a.CSV", "a.CSV", b"\xef\xbb\xbfrun_id,"),
        ("--output a.jsonl", "a.jsonl", b'{"run_id"'),
        ("-o a.txt --format jsonl", "a.txt", b'{"run_id"'),
        ("-o a.parquet", "a.parquet", b"PAR1"),
        ("--format parquet --chunks", "{id}-chunks.parquet", b"PAR1"),
    ],
)
def test_an_exports_format_follows_its_name_unless_given(runs, options, name, opening):
    name = name.format(id=steady().id)
    assert runs("export", "last", *options.split()) == (0, "", f"Wrote {name}.\n")
    assert Path(name).read_bytes().startswith(opening)
    assert list(Path().iterdir()) == [Path(name)]


def test_a_failed_export_leaves_the_earlier_file(runs, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    steady()
    Path("a.csv").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    ran = runs("export", "last", "-o", "a.csv")
    assert ran.code == 1
    assert "No space left" in ran.err
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_an_export_keeps_a_link_and_a_files_privacy(runs):
    steady()
    Path("a.csv").touch(0o600)
    Path("link.csv").symlink_to("a.csv")
    runs("export", "last", "-o", "link.csv")
    assert len(Path("a.csv").read_bytes().splitlines()) == 61
    assert Path("a.csv").stat().st_mode & 0o777 == 0o600


def test_an_export_to_dev_stdout_adds_to_a_log(tmp_path):
    steady(count=2)
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open("a") as file:
        arguments = ["runs", "export", "last", "--format", "jsonl", "-o", "/dev/stdout"]
        subprocess.run([*TOKENRIG, *arguments], stdout=file, cwd=tmp_path, check=True)
    assert [line[:7] for line in log.read_text().splitlines()] == ["earlier", *['{"run_i'] * 2]


@pytest.mark.parametrize(
    "command", ["export last", "export last --format parquet -o -", "list", "show last --json -"]
)
def test_a_closed_pipe_ends_the_command_quietly(command, tmp_path):
    steady()
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        arguments = [*TOKENRIG, "runs", *command.split()]
        ran = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE, cwd=tmp_path)
    assert ran.stderr == b""


def test_stop_waits_for_the_tester_to_end_the_run(runs, going):
    result, store = going

    def tester():
        wait_until(lambda: store.was_asked_to_stop(result.id))
        ended = msgspec.structs.replace(result, status="stopped")
        store.set_result(result.id, ended.status, ended.to_json())

    thread = threading.Thread(target=tester)
    thread.start()
    ran = runs("stop", "last")
    thread.join()
    assert ran == (0, f"Run {result.id} has ended. Its status is stopped.\n", "")


def test_rm_checks_every_run_before_it_removes_any(runs, going):
    running, a, b = going[0], steady(), steady()
    assert runs("rm", a.id, "absent").code == runs("rm", a.id, running.id).code == 2
    assert runs("rm", a.id, "last", b.id).out == f"Removed {a.id}.\nRemoved {b.id}.\n"
    assert [run["id"] for run in json.loads(runs("list", "--json", "-").out)] == [running.id]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("show absent", "no run 'absent'"),
        ("show 2026", "Give more of the id"),
        ("show last --request x", "LEVEL:NUMBER"),
        ("show last --request 3:0", "no request 3:0"),
        ("list --json absent/a.json", "Give --json a file"),
        ("compare last last --fail-on-regression --tolerance 0.05", "Write it as 5%"),
        ("compare last last --tolerance 5%", "Add --fail-on-regression"),
        ("compare last last --json - --html -", "same place"),
        ("export last -o a.xlsx", "give --format"),
        ("export last -o . --format csv", "Is a directory"),
        ("stop last", "not running"),
    ],
)
def test_wrong_input_gets_one_line_and_exit_code_2(runs, command, words):
    steady(), steady()
    ran = runs(*command.split())
    (line,) = ran.err.splitlines()
    assert (ran.code, ran.out) == (2, "")
    assert words in line
