import pytest

from tests.support.stored_runs import failure, record, store_run
from tokenrig.loadtest.metrics.level import ClientLoad
from tokenrig.loadtest.metrics.result_builder import load_warnings, run_warnings
from tokenrig.store.records import Chunks

IN_PAIRS = Chunks([0, 0, 20_000, 20_000, 40_000, 40_000], ["a"] * 6)


def run(lags=(0,), cpu=0.1, more=(), **changes):
    records = [*(record(number, number, **changes) for number in range(10)), *more]
    return store_run(records, effort=ClientLoad(lags, cpu))


def reason(*given, **named):
    (level,) = run(*given, **named).levels
    assert level.client.limited == (level.client.reason is not None)
    return level.client.reason


def test_a_server_that_batches_its_chunks_is_named_and_the_tester_is_not_blamed():
    result = run([1] * 100, chunks=IN_PAIRS, chunk_count=6)
    assert (result.levels[0].client.merged_share, result.levels[0].client.limited) == (0.5, False)
    assert "server or a proxy" in " ".join(run_warnings(result.settings, result.levels))


def test_lag_is_judged_against_what_is_measured():
    lags = [0] * 95 + [50] * 5
    assert "50 ms late" in reason(lags, ttft_ms=100)
    assert reason(lags, ttft_ms=5000) is None


def test_chunks_merged_by_steady_lag_are_the_testers_fault():
    assert "50% of the chunks" in reason([20] * 100, ttft_ms=5000, chunks=IN_PAIRS, chunk_count=6)
    assert reason([20] * 100, ttft_ms=5000) is None


def test_a_tester_out_of_cpu_or_of_files_is_a_limit():
    assert "98% of a core" in reason(cpu=0.98)
    assert "files" in reason(more=[failure(10, 0, "client_resources")])


def test_a_late_start_counts_unless_the_server_kept_the_connection_waiting():
    assert "500 ms late" in reason(start_delay_ms=500)
    result = run(start_delay_ms=500, wait_ms=499)
    assert not result.levels[0].client.limited
    (warning,) = load_warnings(result.settings, result.levels[0], cut_short=False)
    assert "500 ms for the server to take a connection" in warning


def test_load_that_was_not_delivered_is_given_against_the_load_asked():
    late = [record(n, n / 10, start_delay_ms=n * 50) for n in range(21)]
    client = store_run(late, rate=(20.0,)).levels[0].client
    assert (client.scheduled_per_s, client.sent_per_s) == pytest.approx((20, 10))
    assert "sent 10.0 a second of the 20.0 asked" in client.reason
