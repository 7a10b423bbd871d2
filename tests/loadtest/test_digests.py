import contextlib

import msgspec
import numpy
import pytest

from tests.support.scripted_server import ScriptedServer, answer, refuse
from tests.support.stored_runs import failure, record, store_run
from tokenrig import bench
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.metrics.level import ClientLoad, summarize
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.store.database import Database, StoreError
from tokenrig.store.digests import DigestStore


@pytest.fixture
def database(home):
    with contextlib.closing(Database(home)) as opened:
        yield opened


def mixed():
    cancelled = {"outcome": "cancelled"}
    return [
        failure(n, n / 3) if n % 7 == 3 else record(n, n / 3, 90 + n, 1 + n % 13, **more)
        for n in range(600)
        for more in [cancelled if n % 50 == 49 else {}]
    ]


def unread(*_):
    raise AssertionError("the requests were read again")


def test_a_digest_gives_the_same_metrics_without_the_requests(database):
    records = mixed()
    run = store_run([failure(0, -1, "timeout", warmup=True), *records])
    Digests(database).make(run, 0)
    digests = Digests(database, unread)
    assert summarize(run.settings, 0, digests.samples(run, 0), ClientLoad()) == run.levels[0]
    incidents = digests.incidents(run, 0)
    assert incidents.warmup_errors == {"timeout": 1}
    assert incidents.examples["http_429"].body == "slow down"
    blocks = digests.blocks(run, 0)
    assert len(blocks) == 10
    for place, block in enumerate(blocks):
        direct = Samples(records[60 * place : 60 * (place + 1)])
        assert block.outcomes.counts == direct.outcomes.counts
        numpy.testing.assert_equal((block.ok, block.every), (direct.ok, direct.every))
        numpy.testing.assert_equal(block.gaps.milliseconds(), direct.gaps.milliseconds())


@pytest.mark.parametrize("kept", [{"samples-1": b"old"}, {"samples-2": b"\x81damaged"}])
def test_one_that_is_outdated_or_damaged_is_made_again(database, kept):
    run = store_run(mixed())
    DigestStore(database).replace(run.id, 0, kept)
    assert Digests(database).missing(run) == [0]
    assert Digests(database).samples(run, 0).outcomes.counts == run.levels[0].requests
    assert Digests(database).missing(run) == []


def test_one_made_before_its_latest_fields_is_still_used(database):
    run = store_run(mixed())
    kept = Digests(database).make(run, 0)
    fields = msgspec.msgpack.decode(kept["samples-2"])
    del fields["cancelled"], fields["other_models"]
    DigestStore(database).replace(run.id, 0, kept | {"samples-2": msgspec.msgpack.encode(fields)})
    assert Digests(database, unread).samples(run, 0).outcomes.counts == run.levels[0].requests


def test_a_run_writes_them_as_its_levels_end(database):
    with ScriptedServer(lambda r: refuse(500, "oh") if r.number == 1 else answer()) as server:
        run = bench(server.url, model="m", concurrency=[1, 2], requests=3)
    digests = Digests(database, unread)
    assert digests.samples(run, 1).outcomes.counts == run.levels[1].requests
    assert "oh" in digests.incidents(run, 0).examples["http_500"].body


@pytest.mark.parametrize("error", [StoreError("full"), MemoryError()])
def test_a_run_is_not_harmed_by_one_that_cannot_be_written(database, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(DigestStore, "replace", fail)
    with ScriptedServer(answer) as server:
        run = bench(server.url, model="m", concurrency=[1, 2], requests=3)
    assert run.status == "completed"
    assert Digests(database).missing(run) == [0, 1]
