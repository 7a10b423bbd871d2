import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stored_runs import record
from tokenrig.store.database import Database
from tokenrig.store.jobs import JobStore, RunFilter
from tokenrig.store.runs import REMOVED, RunStore


def queue(database, *run_ids):
    for run_id in run_ids:
        assert JobStore(database).add(run_id, "{}", "{}", owner_id=None, test_id=None, most=99)


@pytest.mark.parametrize("most", [1, 3])
def test_claims_at_one_moment_take_no_run_twice_and_keep_the_limit(home, database, most):
    queue(database, *"abcd")
    together = threading.Barrier(8)

    def claim(run_id):
        with contextlib.closing(Database(home)) as own:
            together.wait()
            return run_id if JobStore(own).claim(run_id, "{}", "c", most, lambda: None) else None

    with ThreadPoolExecutor(8) as pool:
        won = list(filter(None, pool.map(claim, "abcd" * 2)))
    assert (
        len(won) == len(set(won)) == JobStore(database).count(RunFilter(status="running")) == most
    )


def test_a_claim_whose_folder_cannot_be_made_leaves_the_run_queued(database):
    def fail():
        raise OSError

    queue(database, "a")
    with pytest.raises(OSError):  # noqa: PT011
        JobStore(database).claim("a", "{}", "c", 1, fail)
    assert JobStore(database).next_queued()[1].claimed_at is None


def test_a_stopped_run_is_neither_claimed_nor_overwritten(database):
    queue(database, "a")
    store = RunStore(database)
    assert store.end_queued("a", "stopped", "stopped")
    assert not JobStore(database).claim("a", "{}", "c", 1, lambda: None)
    store.set_result("a", "completed", "completed")
    assert [(run.status, run.document) for run in store.find()] == [("stopped", "stopped")]


def test_an_event_is_announced_by_one_console(database):
    queue(database, "a")
    jobs = JobStore(database)
    jobs.claim("a", "{}", "ours", 1, lambda: None)
    assert not jobs.unannounced("theirs", 0)
    ((_, job),) = jobs.unannounced("ours", 0)
    assert [jobs.mark_announced(job, "start") for _ in range(2)] == [True, False]
    assert not jobs.unannounced("ours", 0)


def test_a_job_knows_its_place_and_what_was_not_delivered(database):
    queue(database, *"abc")
    jobs = JobStore(database)
    for line in ("one\0", "two"):
        jobs.add_undelivered("c", line)
    found = [job for _, job in jobs.find(RunFilter())]
    assert list(map(jobs.ahead_of, found)) == [2, 1, 0]
    assert found[0].undelivered == "one\0\ntwo\n"


def test_a_removal_hides_the_run_at_once_and_can_be_finished_later(database):
    store = RunStore(database)
    for run_id in ("gone", "kept"):
        store.create(run_id, "{}")
        store.add_requests(run_id, [record(n, n) for n in range(1100)], "{}")
    store.remove("gone", patience_s=0)
    assert [run.id for run in store.find()] == ["kept"]
    assert JobStore(database).count(RunFilter()) == len(store.with_status(REMOVED)) == 1
    store.remove("gone")
    assert not store.with_status(REMOVED)
    assert [len(list(store.records(run_id))) for run_id in ("gone", "kept")] == [0, 1100]
