import contextlib
import os
import sys

import pytest

from tests.support.scripted_server import DONE, delta
from tests.support.server import wait_until
from tokenrig.loadtest.exchange import Exchange, Sent
from tokenrig.loadtest.recording import recorder as recorder_module
from tokenrig.loadtest.recording.measurement import RequestMeasurer
from tokenrig.loadtest.recording.recorder import Recorder, RecorderThread
from tokenrig.loadtest.recording.spool import SpoolWriter
from tokenrig.loadtest.result import Settings
from tokenrig.store.database import Database, StoreError
from tokenrig.store.runs import RunStore

COUNT = 300


@pytest.fixture
def store(home, tmp_path):
    body = delta("a") + DONE
    stamps = (2).to_bytes(8, sys.byteorder) + len(body).to_bytes(8, sys.byteorder)
    with contextlib.closing(SpoolWriter(tmp_path, 0)) as spool:
        for number in range(COUNT):
            exchange = Exchange(1, 2, None, 200, {}, body, stamps)
            spool.add(Sent(0, False, number, 0, 0, 0, None, 1, None, b"{}", exchange))
    with contextlib.closing(Database(home)) as database:
        store = RunStore(database)
        store.create("run", "{}")
        yield store


def recorder_for(store, folder):
    yardstick = RequestMeasurer(Settings(url="", model="m"), None)
    return Recorder(store, "run", folder, yardstick, store.find()[0].cursor)


def numbers(records):
    return sorted(record.number for record in records)


def test_a_store_that_fails_midway_loses_nothing_and_a_successor_repeats_nothing(store, tmp_path):
    def only_once(*arguments):
        store.add_requests = full
        RunStore.add_requests(store, *arguments)

    def full(*_):
        raise StoreError("full")

    store.add_requests = only_once
    recorder = recorder_for(store, tmp_path)
    with pytest.raises(StoreError):
        recorder.catch_up()
    assert 0 < len(list(store.records("run"))) < COUNT
    assert numbers(recorder.records(0)) == list(range(COUNT))
    del store.add_requests
    recorder_for(store, tmp_path).catch_up()
    assert numbers(store.records("run")) == list(range(COUNT))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the idle class")
def test_recording_yields_to_all_other_work_until_the_backlog_is_too_large(
    store, tmp_path, monkeypatch
):
    recorder, classes = recorder_for(store, tmp_path), []
    recorder.catch_up = lambda _: classes.append(os.sched_getscheduler(0))
    backlog = []
    monkeypatch.setattr(recorder_module, "segments", lambda _: backlog)
    with RecorderThread(recorder) as running:
        running.check()
        wait_until(lambda: os.SCHED_IDLE in classes)
        backlog += range(recorder_module.MAX_BACKLOG_BYTES // recorder_module.SEGMENT_BYTES + 1)
        running.check()
        wait_until(lambda: os.SCHED_OTHER in classes)
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
