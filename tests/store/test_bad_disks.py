"""Stored runs on a disk that is full or read-only, or that has damaged them."""

import contextlib
import json
import shutil
import sqlite3
import sys
import tracemalloc

import pytest

from tests.store.test_released import restore
from tests.support.disks import needs_mounts, with_mounts
from tests.support.server import run_tokenrig
from tests.support.stored_runs import record, store_run
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.history import History
from tokenrig.loadtest.stored_result import Summary
from tokenrig.store.database import Database, StoreError
from tokenrig.store.requests import RequestKey, RequestStore
from tokenrig.store.runs import RunStore

READ_ONLY = (
    'mount --bind "$TOKENRIG_HOME" "$TOKENRIG_HOME"; mount -o remount,ro,bind "$TOKENRIG_HOME"'
)
# Several commands in one process, which saves starting one for each.
COMMANDS = """
import sys
from tokenrig.cli.main import main

for command in sys.argv[1:]:
    sys.argv = ["", "runs", *command.split()]
    try:
        main()
    except SystemExit as end:
        print("exit", end.code, file=sys.stderr)
"""


def runs_after(script, folder, *commands):
    """Gives each command's exit code, and all that they wrote to standard error."""
    ran = with_mounts(f'{script}\n"$@"', folder, [sys.executable, "-c", COMMANDS, *commands])
    assert "Traceback" not in ran.stderr, ran.stderr
    return [int(line[5:]) for line in ran.stderr.splitlines() if line[:5] == "exit "], ran.stderr


def a_run(count=20):
    return store_run([record(number, number) for number in range(count)])


def change(home, statement, *values):
    with contextlib.closing(sqlite3.connect(home / "tokenrig.db")) as database, database:
        database.execute(statement, values)


@needs_mounts
def test_a_read_only_home_can_be_listed_shown_compared_and_exported(home, tmp_path):
    first, copied = a_run(), a_run()
    # As a run that was going when the database was copied, which has no spool here.
    change(
        home,
        "UPDATE runs SET status = 'running', alive_at = 0, document = json_set(document, "
        "'$.status', 'running', '$.levels', json('[]')) WHERE id = ?",
        copied.id,
    )
    reads = ["list --json list.json", "show last --request 0:1", f"compare {first.id} last"]
    codes, said = runs_after(READ_ONLY, tmp_path, *reads, "export last -o a.jsonl", "rm last")
    assert codes == [0, 0, 0, 0, 1], said
    assert "Make it and its folder writable" in said
    listed = json.loads((tmp_path / "list.json").read_text())
    assert [(run["status"], run["requests"]["ok"]) for run in listed] == [
        ("interrupted", 20),
        ("completed", 20),
    ]
    assert len((tmp_path / "a.jsonl").read_text().splitlines()) == 20


@needs_mounts
def test_a_read_only_store_of_an_earlier_release_is_read_with_its_killed_runs_spool(home, tmp_path):
    restore(home, "0001")
    for folder in home.glob("spool/*"):
        (folder / "lock").touch()
    assert runs_after(READ_ONLY, tmp_path, "list --json list.json")[0] == [0]
    killed, completed = json.loads((tmp_path / "list.json").read_text())
    assert (killed["status"], killed["requests"]["ok"]) == ("interrupted", 1)
    assert completed["status"] == "completed"


@pytest.mark.parametrize("suffixes", [("", "-wal"), ("", "-wal", "-shm")])
def test_reading_only_sees_what_is_still_in_the_log_and_writes_nothing(home, tmp_path, suffixes):
    copy = tmp_path / "a ?#%41 copy"
    copy.mkdir()
    with contextlib.closing(Database(home)):
        run = a_run()
        for suffix in suffixes:
            shutil.copy(home / f"tokenrig.db{suffix}", copy)
    with contextlib.closing(Database(copy, read_only=True)) as database:
        assert len(list(RunStore(database).records(run.id))) == 20
        with pytest.raises(StoreError, match="readonly"):
            RunStore(database).remove(run.id)
    assert len(list(copy.iterdir())) == len(suffixes)


@needs_mounts
def test_an_export_to_the_homes_full_disk_says_so_and_leaves_the_earlier_file(home, tmp_path):
    a_run(100)
    script = """
    mkdir small; mount -t tmpfs -o size=1m tmpfs small; cp -r "$TOKENRIG_HOME" small/home
    export TOKENRIG_HOME=small/home
    echo earlier > small/a.csv; cat /dev/zero > small/filler 2> /dev/null
    trap 'cat small/a.csv > kept' EXIT
    """
    exports = ["export last -o small/a.csv", "export last --chunks -o small/a.csv"]
    codes, said = runs_after(script, tmp_path, *exports)
    assert (codes, said.count("No space left")) == ([1, 1], 2)
    assert (tmp_path / "kept").read_text() == "earlier\n"


@needs_mounts
@pytest.mark.parametrize("folder", ["rw", "ro"])
def test_a_file_that_must_be_written_in_place_survives_a_full_disk(tmp_path, folder):
    a_run(100)
    script = f"""
    mkdir small out; mount -t tmpfs -o size=16k tmpfs small; mount -t tmpfs tmpfs out
    for name in a b; do
        yes earlier | head -500 > small/$name; touch out/$name; mount --bind small/$name out/$name
    done
    mount -o remount,{folder} out
    trap 'cp small/a small/b .' EXIT
    """
    codes, said = runs_after(
        script, tmp_path, "export last --format csv -o out/a", "list --json out/b"
    )
    assert codes == [1, 0], said
    assert (tmp_path / "a").read_text() == "earlier\n" * 500
    assert json.loads((tmp_path / "b").read_text())[0]["requests"]["ok"] == 100


@pytest.mark.parametrize("column", ["transcript", "chunks"])
@pytest.mark.parametrize("damage", [b"", bytes(20), b"\x91\xff", "text", 7])
def test_a_damaged_request_says_so_and_the_others_are_read(home, caplog, column, damage):
    run = a_run(3)
    change(home, f"UPDATE requests SET {column} = ? WHERE number = 1", damage)
    with History() as history:
        records = list(history.records(run, transcripts=True))
        assert RequestStore(history.database).one(run.id, RequestKey(0, False, 1)) == records[1]
    assert [each.ttft_ms for each in records] == [100] * 3
    assert [bool(each.transcript.error_body) for each in records] == [False, True, False]
    assert f"request 0:1 in run {run.id} are damaged" in caplog.text


def test_no_figure_is_worked_out_from_damaged_chunks(home):
    run = a_run(3)
    change(home, "UPDATE requests SET chunks = x'00' WHERE number = 1")
    with History() as history, pytest.raises(TokenrigError, match=r"chunks of request 0:1 .* dam"):
        list(history.records(run))


@pytest.mark.parametrize("status", ["completed", "running"])
def test_a_damaged_result_keeps_no_run_from_being_listed_and_can_be_removed(home, status):
    whole, damaged = a_run(1), a_run(1)
    statement = "UPDATE runs SET document = substr(document, 1, 99), status = ? WHERE id = ?"
    change(home, statement, status, damaged.id)
    with History() as history:
        assert [run.status for run in history.summaries()] == ["interrupted", "completed"]
        result = history.result("last")
        assert "damaged" in result.error
        with pytest.raises(TokenrigError, match="damaged"):
            history.records(result)
        history.remove(result)
        assert history.summaries() == [Summary.of(whole)]


def test_a_damaged_database_is_named_with_its_remedy(home):
    (home / "tokenrig.db").write_bytes(b"not a database" * 100)
    ran = run_tokenrig("runs", "list")
    assert (ran.returncode, len(ran.stderr.splitlines())) == (1, 1)
    assert "Restore it from a backup" in ran.stderr


def test_the_list_of_runs_holds_far_less_than_their_documents(home):
    run = store_run([record(0, 0)], prompt="x" * 20_000)
    change(
        home,
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 499) INSERT INTO "
        "runs SELECT i, status, i, i, 0, document, cursor FROM runs, n",
    )
    with History() as history:
        tracemalloc.start()
        summaries = history.summaries()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert summaries == [Summary.of(run)] * 500
    assert peak < 500 * len(run.to_json()) / 4
