"""Judges a level of a capacity search: whether it passed, why not, and where the limit may be."""

from collections.abc import Sequence

import numpy
from msgspec.structs import replace

from tokenrig.loadtest.capacity import quota
from tokenrig.loadtest.capacity.document import Cause, Probe, Quota
from tokenrig.loadtest.capacity.early_stop import EarlyStop, Span
from tokenrig.loadtest.capacity.quota import Demand
from tokenrig.loadtest.metrics.client_saturation import fell_short
from tokenrig.loadtest.metrics.distributions import Floats
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.metrics.slo_check import judge
from tokenrig.loadtest.result import Level, Settings, Verdict
from tokenrig.loadtest.slo import ERRORS, Slo, read_slos

_FEWEST = 8
# Waits grow by this many seconds each second when the request rate exceeds the server's throughput
# by the same fraction.
_LEAST_SLOPE = 0.03
# The medians of two quarters of a level seldom differ by chance by this many standard errors of a
# quarter's mean.
_SURE = 5
_MOST_OF_A_PREFILL = 0.8

_OVER_THE_QUOTA = 1.02


def keeps_growing(starts_s: Floats, waits_s: Floats, least_rise_s: float = 0) -> bool:
    """Whether waits rose through every quarter of the level, and by more than their scatter.

    The size of the rise is taken from the second quarter on, since an empty server fills first.
    """
    known = ~numpy.isnan(waits_s)
    starts_s, waits_s = starts_s[known], waits_s[known]
    if len(waits_s) < _FEWEST or not numpy.ptp(starts_s):
        return False
    at, waits = (
        numpy.array([numpy.median(quarter) for quarter in numpy.array_split(column, 4)])
        for column in (starts_s, waits_s)
    )
    scatter = numpy.median(abs(numpy.diff(waits_s) - numpy.median(numpy.diff(waits_s))))
    noise = _SURE * scatter / numpy.sqrt(len(waits_s) / 4)
    steep = numpy.diff(waits) > _LEAST_SLOPE / 2 * numpy.diff(at)
    least = max(_LEAST_SLOPE * (at[3] - at[1]), noise, least_rise_s)
    return bool(steep.all() and waits[3] - waits[1] > least)


def served_at_once(spans: Sequence[Span]) -> tuple[int, float | None]:
    """The most requests that were being answered together, and how long an answer took."""
    if not spans:
        return 0, None
    starts, ttfts, elapsed, ok = numpy.array(spans, float).T
    prefill = ttfts.min()
    began = numpy.sort(starts + ttfts - _MOST_OF_A_PREFILL * prefill)
    ended = numpy.searchsorted(numpy.sort(starts + elapsed), began, "right")
    most = int((numpy.arange(1, len(began) + 1) - ended).max())
    return most, float((elapsed - ttfts)[ok == 1].mean() + prefill) if ok.any() else None


def demand(settings: Settings, level: Level) -> Demand | None:
    if level.latency_ms is None:
        return None
    tokens = ((level.input_tokens or 0) + (level.output_tokens or 0)) / level.requests.ok
    if level.rate:
        return Demand(level.rate * (settings.turns or 1), tokens)
    cycle_s = level.latency_ms.mean / 1000 + sum(settings.think_time_s or ()) / 2
    return Demand((level.concurrency or 1) / cycle_s, tokens)


def assess(
    settings: Settings,
    level: Level,
    samples: Samples,
    after_burst: Samples | None,
    early_stop: EarlyStop,
    limits: Quota | None,
) -> Probe:
    """`after_burst` holds the requests after the opening burst, if they are enough to judge by."""
    slos, load = read_slos(settings.slo), level.concurrency or level.rate or 0
    verdicts = [
        judge(slo, settings, after_burst) if after_burst and slo.metric != ERRORS else verdict
        for slo, verdict in zip(slos, level.slos, strict=True)
    ]
    judged = list(zip(slos, verdicts, strict=True))
    missed = [(slo, verdict) for slo, verdict in judged if not verdict.met]
    cause: Cause | None = None
    slo = None
    if early_stop.left_for:
        cause, slo = early_stop.left_for
    elif missed:
        # If no request succeeded, times are undefined, so the SLO on errors is blamed.
        cause, slo = "slo", max(missed, key=lambda pair: _used(*pair))[0].text
    elif level.rate and _queue_grew(settings, samples):
        cause = "queue"
    taken = quota.share(limits, demand(settings, level))
    errors = next(each for each in slos if each.metric == ERRORS)
    if early_stop.refusals and (level.concurrency or slo == errors.text):
        blamed = early_stop.refusals.most_common(1)[0][0]
        cause = taken[1] if taken and blamed == "quota" else blamed
    elif not cause and taken and taken[0] > _OVER_THE_QUOTA + errors.bound / 100:
        # A quota that refills continuously tolerates this load for a while, but not for long.
        cause = taken[1]
    elif _was_the_tester(level, missed if cause == "slo" else []):
        cause = "tester"
    probe = Probe(
        load=load,
        passed=cause is None,
        cause=cause,
        slo=slo,
        left_early=early_stop.left_for is not None,
        burst_excused=cause is None and not all(verdict.met for verdict in level.slos),
        alone=cause == "slo" and level.client.peak_in_flight <= 1,
        used=max((_used(*pair) for pair in judged if pair[0].metric != ERRORS), default=None),
    )
    knees = [load / taken[0] if taken else None, _knee(level, early_stop) if cause else None]
    return replace(probe, knee=min(filter(None, knees), default=None))


def _used(slo: Slo, verdict: Verdict) -> float:
    return (verdict.value or 0) / max(slo.bound, 1e-3)


def _queue_grew(settings: Settings, samples: Samples) -> bool:
    ok = samples.ok
    steady = ok["start_s"] >= ok["start_s"].min(initial=numpy.inf) + (settings.ramp_s or 0)
    if not steady.any():
        return False
    # With random arrivals, waits rise about this much by chance, and then fall again.
    by_chance_s = 0 if settings.arrival == "constant" else ok["latency_ms"].min() / 1000
    delays = numpy.nan_to_num(ok["start_delay_ms"])
    return any(
        keeps_growing(ok["start_s"][steady], (ok[name] + delays)[steady] / 1000, by_chance_s)
        for name in ("ttft_ms", "latency_ms")
    )


def _was_the_tester(level: Level, missed: Sequence[tuple[Slo, Verdict]]) -> bool:
    """Whether the tester, and not the server, limited the level.

    A lagging tester only makes times longer. So a pass remains valid, and so does a miss that is
    larger than the lag.
    """
    client = level.client
    if not client.limited:
        return False
    if "client_resources" in level.errors or fell_short(client):
        return True
    lag_ms = sum(times.max for times in (client.lag_ms, level.start_delay_ms) if times)
    return bool(missed) and all(
        slo.metric != ERRORS and verdict.value is not None and verdict.value - slo.bound < lag_ms
        for slo, verdict in missed
    )


def _knee(level: Level, early_stop: EarlyStop) -> float | None:
    slots, answer_s = served_at_once(early_stop.spans)
    if not 0 < slots < level.client.peak_in_flight or level.requests.failed:
        return None
    return slots if level.concurrency else answer_s and slots / answer_s
