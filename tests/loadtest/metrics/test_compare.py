import json

import msgspec
import numpy
import pytest

from tests.support.stored_runs import failure, record
from tokenrig.loadtest.metrics.compare import (
    changed_model,
    compare_all,
    cut_by_cap,
    failures,
    workload_differences,
)
from tokenrig.loadtest.metrics.level import ClientLoad, summarize
from tokenrig.loadtest.metrics.noise_blocks import block_sizes, split
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.result import Result, Settings
from tokenrig.store.records import Chunks

TRIALS = 100


class Runs:
    """A history in memory, since the simulations make many hundreds of runs."""

    def __init__(self):
        self._records = {}

    def add(self, records, status="completed", effort=None, **settings):
        load = {} if "rate" in settings else {"concurrency": (1,)}
        settings = Settings(**{"url": "http://host", "model": "m"} | load | settings)
        name = str(len(self._records))
        self._records[name] = sorted(records, key=lambda each: each.start_s)
        run = Result(id=name, status=status, started_at="", settings=settings)
        levels = [
            summarize(settings, index, Samples(self.records(run, index)), effort or ClientLoad())
            for index in range(len(settings.loads()))
        ]
        return msgspec.structs.replace(run, levels=levels)

    def records(self, result, level):
        return (each for each in self._records[result.id] if each.level == level)

    def blocks(self, result, index):
        level = result.levels[index]
        sizes = block_sizes(level.requests.total, level.concurrency)
        samples = Samples(self.records(result, index), sizes)
        return split(samples, sizes, samples.block_gaps)


def compare(runs, a, b):
    return compare_all(runs, [a, b])[0]


@pytest.fixture
def runs():
    return Runs()


def traffic(seed, count=200, users=1, rate=None, scale=1, spread=0.15, memory=0, level=0):
    """Each request's slowness follows the last one's by `memory`, and its gaps all share it."""
    random = numpy.random.default_rng(seed)
    free_at, due, mood, records = [0.0] * users, 0.0, random.normal(size=2), []
    for number in range(count):
        mood = memory * mood + (1 - memory**2) ** 0.5 * random.normal(size=2)
        ttft, pace = scale * numpy.exp(spread * mood) * (100, 10)
        times = ttft + numpy.append(0, pace * random.uniform(0.9, 1.1, 4)).cumsum()
        user = free_at.index(min(free_at))
        due = due + random.exponential(1 / rate) if rate else free_at[user]
        free_at[user] = due + times[-1] / 1000
        chunks = Chunks((1000 * times).astype(int).tolist(), [" a"] * 5)
        measured = {"elapsed_ms": times[-1], "tpot_ms": (times[-1] - ttft) / 4, "chunks": chunks}
        records.append(record(number, due, ttft, level=level, **measured))
    return records


def in_step(seed, users=16, rounds=4):
    """All the users of a round are served as one batch, and take nearly the same time."""
    return [
        record(users * each.number + user, each.start_s, each.ttft_ms + user / 100, each.tpot_ms)
        for each in traffic(seed, rounds)
        for user in range(users)
    ]


def two_speeds(seed):
    """As with a cache that half the requests hit. The median falls on either side by chance."""
    ttfts = numpy.random.default_rng(seed).choice([20.0, 900.0], 100) + numpy.arange(100) % 7
    starts = (ttfts + 40).cumsum() - ttfts - 40
    return [record(number, starts[number] / 1000, ttft) for number, ttft in enumerate(ttfts)]


def flaky(seed):
    return failing(traffic(seed), numpy.random.default_rng([seed, 1]).random(200) < 0.03)


def failing(records, which):
    return [
        failure(each.number, each.start_s, elapsed_ms=each.elapsed_ms) if fails else each
        for each, fails in zip(records, which, strict=True)
    ]


def three_levels(seed):
    return [
        each
        for level, users in enumerate((1, 2, 4))
        for each in traffic([seed, level], 100, users, memory=0.5, level=level)
    ]


def changes(comparison):
    (pair,) = comparison.levels
    return {(change.figure, change.statistic): change for change in pair.changes}


def verdicts(comparison):
    return {change.verdict for pair in comparison.levels for change in pair.changes}


ALIKE = {
    "independent": (traffic, {"slo": ("ttft_p95<120ms",)}),
    "autocorrelated": (lambda seed: traffic(seed, 300, 4, memory=0.9), {"concurrency": (4,)}),
    "short": (lambda seed: traffic(seed, 12, memory=0.3), {}),
    "heavy tails": (lambda seed: traffic(seed, 128, 32, spread=1), {"concurrency": (32,)}),
    "open loop": (lambda seed: traffic(seed, rate=20, memory=0.7), {"rate": (20,)}),
    "users in step": (in_step, {"concurrency": (16,)}),
    "two speeds": (two_speeds, {}),
    "some failures": (flaky, {}),
    "three levels": (three_levels, {"concurrency": (1, 2, 4)}),
}


@pytest.mark.parametrize("case", ALIKE)
def test_runs_of_the_same_server_rarely_differ_in_any_metric(runs, case):
    make, settings = ALIKE[case]
    flagged = 0
    for trial in range(TRIALS):
        a, b = (runs.add(make(seed), **settings) for seed in (2 * trial, 2 * trial + 1))
        found = verdicts(compare(runs, a, b))
        assert found != {"too_few_samples"}
        flagged += bool(found & {"better", "worse"})
    # 5 in 100 are allowed, and chance alone takes that to 9.
    assert flagged <= 9


@pytest.mark.parametrize(("count", "memory"), [(100, 0), (400, 0.7)])
def test_a_server_that_is_a_fifth_slower_is_caught(runs, count, memory):
    caught = covered = 0
    for trial in range(30):
        a = runs.add(traffic([trial, 0], count, 4, memory=memory), concurrency=(4,))
        b = runs.add(traffic([trial, 1], count, 4, memory=memory, scale=1.2), concurrency=(4,))
        comparison = compare(runs, a, b)
        caught += bool(failures(comparison, b, 0.05))
        covered += all(
            change.low <= (0.2 if change.statistic else 1 / 1.2 - 1) <= change.high
            for change in changes(comparison).values()
            if change.figure != "error_share"
        )
    assert caught == 30
    assert covered >= 27


def test_faster_is_better_for_rates_and_times_alike(runs):
    a, b = runs.add(traffic(0)), runs.add(traffic(1, scale=0.5))
    found = changes(compare(runs, a, b))
    assert found.pop(("error_share", None)).verdict == "noise"
    assert {change.verdict for change in found.values()} == {"better"}


def test_the_values_are_those_of_the_result_and_leave_out_the_warm_up(runs):
    warm = record(0, -9, ttft_ms=8000, warmup=True)
    a = runs.add([warm, *flaky(0)], slo=("ttft_p95<100ms",))
    found = changes(compare(runs, a, a))
    assert found.pop(("error_share", None)).a == a.levels[0].requests.failed / 200
    assert len(found) == 11
    for (name, statistic), change in found.items():
        stored = getattr(a.levels[0], name)
        assert change.a == pytest.approx(getattr(stored, statistic) if statistic else stored)


def test_a_closed_loops_throughput_is_as_uncertain_as_its_replies(runs):
    def width(spread):
        a, b = (runs.add(traffic(s, users=8, spread=spread), concurrency=(8,)) for s in (0, 1))
        change = changes(compare(runs, a, b))["requests_per_s", None]
        return change.high - change.low

    assert 0.01 < width(0.05) < width(0.5) / 4


def test_a_queue_that_keeps_growing_is_not_taken_for_noise(runs):
    a = runs.add([record(n, n / 20) for n in range(200)], rate=(20,))
    b = runs.add([record(n, n / 20, ttft_ms=100 + 50 * n) for n in range(200)], rate=(20,))
    found = changes(compare(runs, a, b))
    assert found["ttft_ms", "p50"].verdict == found["requests_per_s", None].verdict == "worse"


def test_an_outage_is_a_regression_from_a_run_with_no_failures(runs):
    a = runs.add(traffic(0))
    b = runs.add(failing(traffic(1), [n >= 180 for n in range(200)]))
    assert "At 1 user, Errors went from 0.00% to 10.0% (+10.0 pt)." in failures(
        compare(runs, a, b), b, 0.05
    )


def test_goodput_may_fall_to_zero_or_rise_from_it(runs):
    good, bad = (runs.add(traffic(0, scale=s), slo=("ttft_p95<300ms",)) for s in (1, 9))
    fell = changes(compare(runs, good, bad))["goodput_per_s", None]
    rose = changes(compare(runs, bad, good))["goodput_per_s", None]
    assert (fell.change, fell.verdict) == (-1, "worse")
    assert (rose.change, rose.high, rose.verdict) == (None, None, "better")


def test_gaps_of_zero_are_no_change(runs):
    a, b = (runs.add([record(n, n, gap_ms=0) for n in range(50)]) for _ in "ab")
    comparison = compare(runs, a, b)
    gap = changes(comparison)["chunk_gap_ms", "p50"]
    assert gap.cells() == ("0.00", "0.00", "+0.0%", "+0.0 to +0.0%", "noise")
    assert json.loads(comparison.to_json())["a"] == a.id


def test_a_change_within_the_tolerance_passes(runs):
    a, b = runs.add(traffic(0, spread=0.01)), runs.add(traffic(1, spread=0.01, scale=1.03))
    comparison = compare(runs, a, b)
    assert "worse" in verdicts(comparison)
    assert not failures(comparison, b, 0.05)
    assert failures(comparison, b, 0.02)


def test_a_level_too_slow_for_a_verdict_does_not_hide_behind_another(runs):
    a = runs.add([*traffic(0), *traffic(1, users=8, level=1)], concurrency=(1, 8))
    b = runs.add([*traffic(0), *traffic(2, 16, users=8, scale=19, level=1)], concurrency=(1, 8))
    assert "At 8 users" in failures(compare(runs, a, b), b, 0.05)[0]


def test_a_tail_needs_more_requests_than_a_median(runs):
    found = changes(compare(runs, runs.add(traffic(0, 40)), runs.add(traffic(1, 40, scale=2))))
    assert found["ttft_ms", "p50"].verdict == "worse"
    assert (found["ttft_ms", "p95"].verdict, found["ttft_ms", "p95"].low) == (
        "too_few_samples",
        None,
    )


@pytest.mark.parametrize(
    ("records", "settings", "words"),
    [
        ([failure(n, n) for n in range(50)], {}, "no request of B succeeded"),
        (traffic(1), {"status": "stopped"}, "B is not complete"),
        (traffic(1, 5), {}, "No times could be compared"),
        (traffic(1, 1), {}, "No times could be compared"),
        ([], {}, "No times could be compared"),
        (traffic(1), {"concurrency": (2, 4)}, "No times could be compared"),
    ],
)
def test_a_run_that_cannot_be_judged_does_not_pass(runs, records, settings, words):
    a, b = runs.add(traffic(0)), runs.add(records, **settings)
    assert words in " ".join(failures(compare(runs, a, b), b, 0.05))


def test_levels_pair_by_load_and_the_rest_are_noted(runs):
    a = runs.add(three_levels(0), concurrency=(1, 2, 4))
    b = runs.add(three_levels(1), concurrency=(4, 8, 1))
    comparison = compare(runs, a, b)
    assert [(pair.a_level, pair.b_level) for pair in comparison.levels] == [(0, 2), (2, 0)]
    assert comparison.notes == [
        "Not compared, since only A has that load: 2 users.",
        "Not compared, since only B has that load: 8 users.",
    ]


def test_what_makes_runs_unlike_is_noted_but_not_the_seed(runs):
    a = runs.add(traffic(0), seed=1, slo=("ttft_p95<1s",))
    longer = [record(n, n, texts=("a",) * 9) for n in range(50)]
    b = runs.add(longer, effort=ClientLoad(cpu_share=1), concurrency=(2,), slo=("ttft_p95<2s",))
    comparison = compare(runs, a, b)
    assert [each.setting for each in comparison.differences] == ["concurrency", "slo"]
    assert ("goodput_per_s", None) not in changes(comparison)
    notes = " ".join(comparison.notes)
    for words in ("loads differ", "B was limited by the tester", "SLOs differ", "and 9 in B"):
        assert words in notes


@pytest.mark.parametrize(("count", "survivors"), [(2, 0), (20, 0), (200, 0), (200, 20)])
def test_a_run_whose_requests_mostly_failed_is_worse_and_in_nothing_better(runs, count, survivors):
    lucky = [record(n, n / 2, ttft_ms=10, gap_ms=1) for n in range(survivors)]
    a = runs.add(traffic(0))
    b = runs.add(lucky + [failure(n, n / 1000) for n in range(survivors, count)])
    assert verdicts(compare(runs, a, b)) == {"worse"}
    assert ("requests_per_s", None) in changes(compare(runs, a, b))
    assert verdicts(compare(runs, b, a)) == {"better"}


def test_a_stopped_level_is_compared_by_its_own_rates(runs):
    cut = record(200, 28, texts=(" a",) * 3, outcome="cancelled")
    a = runs.add([*traffic(0), cut], status="stopped")
    assert a.levels[0].requests_per_s * a.levels[0].duration_s == pytest.approx(200.6)
    found = changes(compare(runs, a, a))
    assert found["requests_per_s", None].a == pytest.approx(a.levels[0].requests_per_s)


@pytest.mark.parametrize("tenths", [4, 9])
@pytest.mark.parametrize("texts", [[], ["<think>", "\n", "</think>"]])
def test_empty_replies_are_errors_and_make_nothing_better(runs, tenths, texts):
    said = {"characters": len("".join(texts)), "chunks": Chunks([1000] * len(texts), texts)}
    quick = {"elapsed_ms": 1, "finish_reason": "stop", "max_tokens": 99, **said}
    records = [
        record(each.number, each.start_s / 1.5, 1, **quick)
        if each.number % 10 < tenths
        else msgspec.structs.replace(each, start_s=each.start_s / 1.5)
        for each in traffic(0)
    ]
    a, b = runs.add(traffic(0)), runs.add(records)
    comparison = compare(runs, a, b)
    errors = changes(comparison)["error_share", None]
    assert (errors.b, errors.verdict) == (tenths / 10, "worse")
    assert "better" not in {change.verdict for change in changes(comparison).values()}
    assert any("Errors went from" in each for each in failures(comparison, b, 0.05))
    assert any("B had empty replies" in note for note in comparison.notes)


@pytest.mark.parametrize(
    ("first", "second", "fails"),
    [("gpt-4o", "gpt-4o-mini", True), ("gpt-4o", None, True), ("gpt-4o", "gpt-4o-0806", False)],
)
def test_the_models_that_answered_must_be_the_same(runs, first, second, fails):
    a, b = (
        runs.add([record(0, 0, chunks=Chunks([1], ["a"], other_model=name))])
        for name in (first, second)
    )
    assert bool(changed_model(a, b)) == fails


def test_a_run_that_its_cap_left_far_shorter_does_not_pass(runs):
    a = runs.add(traffic(0))
    short, whole = (runs.add(traffic(1, count), max_total_tokens=999) for count in (20, 190))
    assert "B sent 20 requests and A 200" in cut_by_cap(a, short)[0]
    assert cut_by_cap(a, whole) == []


def test_empty_replies_or_another_models_do_not_pass(runs):
    def run(**changed):
        return runs.add([record(n, n, **changed) for n in range(20)])

    a, empty, other = run(), run(characters=0), run(chunks=Chunks([1], ["a"], other_model="x"))
    assert "every reply of B was empty" in failures(compare(runs, a, empty), empty, 0.05)[0]
    assert changed_model(a, other) == ["A measured m, but B measured x (answering for m)."]
    assert changed_model(other, other) == changed_model(a, a) == []


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"dataset_digest": "2"}, ["dataset_digest"]),
        ({"concurrency": (2,), "max_tokens": 5}, ["concurrency", "max_tokens"]),
        ({"think_time_s": (1, 1), "extra": {"n": 2}}, ["think_time_s", "extra"]),
        ({"dataset": "moved.jsonl", "seed": 7}, []),
        ({"url": "http://new", "model": "new", "processes": 2, "slo": ("errors<5%",)}, []),
    ],
)
def test_the_workload_is_what_the_server_was_asked_to_do(runs, changed, named):
    settings = {"dataset": "rows.jsonl", "dataset_digest": "1"}
    a, b = runs.add([], **settings), runs.add([], **settings | changed)
    assert [each.setting for each in workload_differences(a, b)] == named
