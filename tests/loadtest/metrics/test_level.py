import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from tests.support.stored_runs import failure, record, store_run
from tokenrig.loadtest.metrics.distributions import Histogram, counted_distribution, distribution
from tokenrig.loadtest.metrics.result_builder import run_warnings
from tokenrig.loadtest.result import Distribution


def level_of(records, **settings):
    return store_run(records, **settings).levels[0]


def test_percentiles_interpolate_linearly():
    assert distribution([1000, 0]) == Distribution(500, 0, 500, 900, 950, 990, 999, 1000)


@given(st.lists(st.lists(st.integers(0, 50) | st.integers(0, 10**9), min_size=1), min_size=1))
def test_counted_gaps_have_the_percentiles_of_the_gaps_themselves(batches):
    histogram = Histogram()
    for batch in batches:
        histogram.add(numpy.array(batch))
        histogram.milliseconds()
    gaps = numpy.concatenate(batches) / 1000
    expected = (gaps.mean(), *numpy.percentile(gaps, (0, 50, 90, 95, 99, 99.9, 100)))
    found = astuple(counted_distribution(*histogram.milliseconds()))
    assert found == pytest.approx(expected, abs=1e-5)


def test_rates_count_idle_seconds_and_leave_out_the_last_part_of_one():
    # Five chunks each: from 0.1 s to 0.9 s, from 3.6 s to 4.4 s, and at the very end.
    level = level_of([record(0, 10, gap_ms=200), record(1, 13.5, gap_ms=200), record(2, 15.2)])
    assert level.duration_s == pytest.approx(5.34)
    assert level.per_second.output_tokens == distribution([5, 0, 0, 2, 3])
    assert level.per_second.characters == distribution([10, 0, 0, 4, 6])
    assert level.per_second.total_tokens == distribution([15, 0, 0, 12, 3])
    assert level.per_second.requests == distribution([1, 0, 0, 0, 1])
    assert level.per_second.active_users == distribution([0.9, 0, 0, 0.5, 0.4])
    assert level.per_minute is None


def test_minutes_add_up_their_seconds_over_many_requests():
    starts = [number / 10 for number in range(595)] + [61, 121]
    level = level_of([record(number, start) for number, start in enumerate(starts)])
    assert level.per_minute.requests == distribution([595, 1])
    assert level.per_minute.input_tokens == distribution([5950, 10])
    assert level.per_minute.active_users.max == pytest.approx(595 * 0.14 / 60, abs=1e-5)
    assert (level.chunk_gap_ms.max, level.chunks, level.client.peak_in_flight) == (10, 5 * 597, 2)


def test_each_request_has_its_own_counts_and_speed():
    per_request = level_of([record(0, 0, 100, 100, texts=("ab",) * 10)]).per_request
    assert [each.p50 for each in astuple(per_request)] == [10, 10, 10, 20, 10]


def verdicts(level):
    return {verdict.slo: verdict.met for verdict in level.slos}


def test_fast_replies_among_refusals_miss_on_errors():
    records = [record(0, 0), *(failure(number, 0) for number in range(1, 10))]
    level = level_of(records, slo=("ttft_p95<500ms",))
    assert verdicts(level) == {"ttft_p95<500ms": True, "errors<1%": False}
    assert verdicts(level_of(records, slo=("errors<=90%",))) == {"errors<=90%": True}


def test_goodput_counts_requests_within_every_bound():
    records = [
        record(0, 0),
        record(1, 0, ttft_ms=960),
        record(2, 0, longest_gap_ms=80),
        record(3, 0, start_delay_ms=450),
        record(4, 0, texts=("one chunk",)),
        failure(5, 0),
    ]
    level = level_of(records, slo=("ttft_p50<500ms", "chunk_gap_p99<50ms"))
    assert (level.duration_s, level.goodput_per_s, level.requests_per_s) == (1, 2, 5)
    assert level_of(records).goodput_per_s is None


def test_an_slo_on_ttft_includes_the_delay_of_the_start():
    level = level_of([record(0, 0, start_delay_ms=450)], slo=("ttft_max<500ms",))
    assert (level.ttft_ms.max, level.slos[0].value, level.slos[0].met) == (100, 550, False)


def test_an_slo_on_an_undefined_metric_is_missed():
    whole = record(0, 0, tpot_ms=None, chunk_count=None)
    level = level_of([whole], slo=("tpot_p99<1s",))
    assert (level.slos[0].value, level.slos[0].met, level.goodput_per_s) == (None, False, 0)


@pytest.mark.parametrize(
    ("count", "changes", "settings", "expected"),
    [
        (100, {}, {}, []),
        (99, {}, {}, ["p99 and above"]),
        (19, {}, {}, ["p95 and above"]),
        (100, {"max_tokens": 9}, {"max_tokens": 9}, ["shorter than the 9 tokens"]),
        (100, {"input_tokens": 1000, "cached_tokens": 25}, {}, []),
        (100, {"input_tokens": 1000, "cached_tokens": 300}, {}, ["30% of the input"]),
        (100, {"input_tokens": 1000, "cached_tokens": 300}, {"prefix_tokens": 290}, []),
    ],
)
def test_a_warning_comes_only_with_its_cause(count, changes, settings, expected):
    result = store_run([record(number, number, **changes) for number in range(count)], **settings)
    found = list(run_warnings(result.settings, result.levels))
    assert len(found) == len(expected)
    assert all(words in warning for words, warning in zip(expected, found, strict=True))
