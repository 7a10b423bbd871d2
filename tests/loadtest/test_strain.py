import asyncio
import gc
import time

import pytest
import uvloop
from msgspec.structs import replace

from tokenrig.loadtest.measurement import Yardstick
from tokenrig.loadtest.result import Client, Counts, Distribution
from tokenrig.loadtest.strain import strain
from tokenrig.loadtest.tally import Tally
from tokenrig.loadtest.vitals import Vitals


def level(lags, ttft=100, merged=0.0, errors=None):
    return replace(
        Tally(Yardstick()).level(8, Counts(), None, 8),
        ttft_ms=Distribution.of([ttft]),
        chunk_gap_ms=Distribution.of([10]),
        client=Client(False, Distribution.of(lags), merged, 8),
        errors=errors or {},
    )


def test_a_server_that_batches_its_chunks_is_not_blamed_on_the_tester():
    assert strain(level([1] * 100, merged=0.9), cpu_s=1, wall_s=10) is None


def test_lag_is_judged_against_what_is_measured():
    lags = [0] * 95 + [50] * 5
    assert "50 ms late" in strain(level(lags, ttft=100), 1, 10)
    assert strain(level(lags, ttft=5000), 1, 10) is None


@pytest.mark.parametrize(("merged", "blamed"), [(0.5, True), (0.0, False)])
def test_chunks_merged_by_steady_lag_are_the_testers_fault(merged, blamed):
    assert bool(strain(level([20] * 100, ttft=5000, merged=merged), 1, 10)) == blamed


def test_a_tester_out_of_cpu_or_of_files_is_a_limit():
    assert "98% of a core" in strain(level([0]), cpu_s=9.8, wall_s=10)
    assert "files" in strain(level([0], errors={"client_resources": 1}), 1, 10)


def test_a_blocked_loop_counts_for_all_the_time_it_was_blocked():
    vitals = Vitals()

    async def block():
        with vitals:
            assert not gc.isenabled()
            await asyncio.sleep(0)
            time.sleep(0.3)  # noqa: ASYNC251

    uvloop.run(block())
    assert gc.isenabled()
    assert max(vitals.lags_ms) > 250
    assert sum(lag > 100 for lag in vitals.lags_ms) >= 8
