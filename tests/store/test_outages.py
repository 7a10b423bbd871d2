"""PostgreSQL goes away in the middle of things, and comes back."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import tokenrig
from tests.support.bench import stored
from tests.support.scripted_server import ScriptedServer, answer
from tests.support.server import wait_until
from tests.support.stored_runs import record
from tokenrig.console.context import ConsoleContext
from tokenrig.console.queue.dispatcher import Dispatcher
from tokenrig.loadtest.recording.recorder import Outage, Recorder
from tokenrig.loadtest.recording.recovery import recover
from tokenrig.loadtest.result import Result, Settings
from tokenrig.store.database import Database, StoreUnavailable
from tokenrig.store.jobs import JobStore
from tokenrig.store.runs import RunStore
from tokenrig.store.tables import runs

QUEUED = Result(
    id="r", name=None, status="queued", started_at="", settings=Settings(url="", model="m")
)


@pytest.fixture
def database(postgres_url, home):
    with contextlib.closing(Database(home)) as opened:
        yield opened


def keys(records):
    return sorted((each.level, each.number) for each in records)


@contextlib.contextmanager
def paused_bench(after, **options):
    """Gives the run's future once `after` requests are stored, and an event that lets it go on."""
    go_on = threading.Event()
    with (
        ThreadPoolExecutor(1) as thread,
        ScriptedServer(lambda r: (r.number < after or go_on.wait(60)) and answer()) as endpoint,
    ):
        run = thread.submit(tokenrig.bench, endpoint.url, model="m", **options)
        try:
            wait_until(lambda: run.done() or len(endpoint.requests) > after)
            wait_until(lambda: len(stored()[1]) == after)
            yield run, go_on
        finally:
            go_on.set()


def test_a_run_outlasts_a_crash_that_spans_the_end_of_a_level(postgres, postgres_url, caplog):
    with paused_bench(3, concurrency=[1, 2], requests=10) as (run, go_on):
        with postgres.away():
            go_on.set()
            wait_until(lambda: run.done() or "waits up to 60 s" in caplog.text)
        run.result()
    result, records = stored()
    assert (result.status, [x.requests.ok for x in result.levels]) == ("completed", [10, 10])
    assert keys(records) == [(level, number) for level in (0, 1) for number in range(10)]


def test_a_run_that_gives_up_waiting_is_stored_later(postgres, postgres_url, monkeypatch):
    monkeypatch.setattr("tokenrig.loadtest.recording.result_writer._OUTAGE_S", 0.1)
    with paused_bench(3, concurrency=[1, 2], requests=10) as (run, go_on), postgres.away():
        go_on.set()
        with pytest.raises(StoreUnavailable, match="until it can be stored"):
            run.result()
    result, records = stored()
    assert (result.status, result.error) == ("interrupted", "The database was away for over 0.1 s.")
    assert keys(records) == [(0, number) for number in range(10)]


def test_a_commit_whose_answer_is_lost_stores_and_counts_nothing_twice(postgres_url, monkeypatch):
    add, seen, lost = RunStore.add_requests, [], set()

    def add_and_lose_the_answer(store, run_id, records, cursor):
        add(store, run_id, records, cursor)
        if cursor not in lost:
            lost.add(cursor)
            raise StoreUnavailable("lost")

    def catch_up(recorder, *arguments, real=Recorder.catch_up):
        try:
            real(recorder, *arguments)
        finally:
            seen.append(keys(recorder.records(0)))

    monkeypatch.setattr(RunStore, "add_requests", add_and_lose_the_answer)
    monkeypatch.setattr(Recorder, "catch_up", catch_up)
    with ScriptedServer() as endpoint:
        tokenrig.bench(endpoint.url, model="m", requests=5)
    result, records = stored()
    assert (result.status, len(records), bool(lost)) == ("completed", 5, True)
    assert all(len(set(each)) == len(each) for each in seen)


def test_reading_a_level_goes_on_where_a_restart_broke_it_off(postgres, database, tmp_path):
    store = RunStore(database)
    store.create("r", "{}")
    store.add_requests("r", [record(n, n // 7) for n in range(600)], "{}")
    records = Recorder(store, "r", tmp_path, None, outage=Outage(60)).records(0)
    first = next(records)
    postgres.stop(crash=False)
    postgres.start()
    assert [each.number for each in (first, *records)] == list(range(600))
    assert database.away_at


def test_another_machines_run_is_not_taken_for_dead_because_of_an_outage(database, home):
    store = RunStore(database)
    running = QUEUED.to_json().replace("queued", "running")
    store.create("r", running)
    with database.transaction() as connection:
        connection.execute(runs.update().values(alive_at=0))
    database.away_at = time.time()
    assert recover(home, store, *store.find()).status == "running"
    database.away_at -= 301
    assert recover(home, store, *store.find()).status == "interrupted"


@pytest.mark.parametrize("committed", [True, False])
def test_a_claim_whose_answer_is_lost_is_settled_later(database, home, monkeypatch, committed):
    def lose(*_):
        raise StoreUnavailable("lost")

    def claim(jobs, *arguments, real=JobStore.claim):
        *others, take_folder = arguments
        lose(real(jobs, *others, take_folder if committed else lambda: lose(take_folder())))

    JobStore(database).add("r", QUEUED.to_json(), "{}", owner_id=None, test_id=None, most=1)
    monkeypatch.setattr(JobStore, "claim", claim)
    setup = SimpleNamespace(url="", settings=SimpleNamespace(url=None, parallel_runs=1))
    dispatcher = Dispatcher(ConsoleContext(setup, home, database))
    with pytest.raises(StoreUnavailable):
        dispatcher._claim(*dispatcher._upcoming())
    settled = dispatcher._confirmed(dispatcher._in_doubt)
    assert (settled is not None, (home / "spool" / "r").exists()) == (committed, committed)
    assert RunStore(database).find()[0].status == ("running" if committed else "queued")
    if settled:
        settled.folder.close()
