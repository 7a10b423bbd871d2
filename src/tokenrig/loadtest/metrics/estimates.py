"""Estimates a level's metrics with confidence intervals, for comparisons.

Neighbouring requests share a queue and a batch, and a request's gaps share more. Only whole blocks
are therefore taken to be independent, and their spread gives the noise (the method of batch
means). Nothing is drawn at random, so the same runs always compare the same.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy

from tokenrig.loadtest.metrics.definitions import (
    COMPARED_RATES,
    COMPARED_TIMES,
    ERROR_SHARE,
    RateMetric,
)
from tokenrig.loadtest.metrics.distributions import SHARES, Counted, Floats, PooledBlocks
from tokenrig.loadtest.metrics.noise_blocks import FEWEST_BLOCKS, FEWEST_REQUESTS, MOST_BLOCKS
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.metrics.slo_check import empty_replies
from tokenrig.loadtest.result import Level, Settings

Bounds = tuple[float, float]

_RIGHT_ANGLE = math.pi / 2

# A metric's name, and for a time its percentile.
Key = tuple[str, str | None]

# For each percentile: how many values an interval needs, and in how many blocks.
_MINIMUM_SAMPLES = {"p50": (FEWEST_REQUESTS, FEWEST_BLOCKS), "p95": (100, MOST_BLOCKS)}


class Estimate(NamedTuple):
    value: float
    blocks: int
    # The values that lie a given number of standard errors below and above. None if unknown.
    bounds: Callable[[float], Bounds] | None = None


def rate(amounts: Floats, seconds: Floats, duration_s: float, end_error_s: float) -> Estimate:
    """`seconds` need only be in proportion to the time that each block took."""
    total = float(amounts.sum())
    root, root_error = math.sqrt(total), 0.5
    if total:
        among_blocks = _ratio_error(amounts / total, seconds / seconds.sum())
        root_error = root * math.hypot(among_blocks, end_error_s / duration_s) / 2

    def bounds(errors: float) -> Bounds:
        # The square root of a Poisson count has a standard error of 0.5, even for a count of zero.
        margin = errors * root_error
        return max(0, root - margin) ** 2 / duration_s, (root + margin) ** 2 / duration_s

    return Estimate(total / duration_s, len(amounts), bounds)


def share(hits: Floats, totals: Floats, *, independent: bool) -> Estimate:
    value = float(hits.sum() / totals.sum())
    size = float(totals.sum()) if independent else _effective_size(hits, totals)

    def bounds(errors: float) -> Bounds:
        angle, margin = _angle(value), errors / (2 * math.sqrt(size))
        return _share(angle - margin), _share(angle + margin)

    return Estimate(value, len(hits), bounds)


def percentile(blocks: Sequence[Counted], place: float) -> Estimate:
    """Bounds the share of values under the percentile, and reads off the values there (Woodruff).

    Unlike an error in milliseconds, that holds for a median which lies between two clusters.
    """
    pool = PooledBlocks(blocks)

    def at(part: float) -> float:
        rank = part * (pool.sizes.sum() - 1)
        below, above = pool.at(math.floor(rank)), pool.at(math.ceil(rank))
        return float(below + (above - below) * (rank % 1))

    value, angle, totals = at(place), _angle(place), pool.sizes.astype(float)
    # The percentile may be a value that many share, and they may be counted on either side.
    unders = pool.under(value, "left"), pool.under(value, "right")
    size = min(_effective_size(under.astype(float), totals) for under in unders)

    def bounds(errors: float) -> Bounds:
        margin = errors / (2 * math.sqrt(size))
        # The truth may lie beyond the least and the greatest value seen, so the bound goes on.
        down = (value - at(_share(angle - margin))) * max(1, margin / angle)
        up = (at(_share(angle + margin)) - value) * max(1, margin / (_RIGHT_ANGLE - angle))
        return max(0, value - down), value + up

    return Estimate(value, int(numpy.count_nonzero(totals)), bounds)


def paired_bounds(a: Estimate, b: Estimate, risk: float) -> tuple[Bounds, Bounds] | None:
    """The bounds of both estimates, by Student's t with Welch's degrees of freedom."""
    if a.bounds is None or b.bounds is None:
        return None
    of_a, of_b = ((high - low) ** 2 for low, high in (a.bounds(1), b.bounds(1)))
    denominator = of_a**2 / (a.blocks - 1) + of_b**2 / (b.blocks - 1)
    errors = student_t(risk, (of_a + of_b) ** 2 / denominator if denominator else a.blocks - 1)
    return a.bounds(errors), b.bounds(errors)


def difference_interval(a: float, b: float, of_a: Bounds, of_b: Bounds) -> Bounds:
    """The interval of B - A, from those of A and B, by Zou and Donner's MOVER method."""
    return (
        b - a - math.hypot(b - of_b[0], of_a[1] - a),
        b - a + math.hypot(of_b[1] - b, a - of_a[0]),
    )


def ratio_interval(a: float, b: float, of_a: Bounds, of_b: Bounds) -> Bounds:
    """The interval of B / A: every r for which the interval of B - rA holds zero."""
    inverse = _least_ratio(a, of_a[0], b, of_b[1])
    return _least_ratio(b, of_b[0], a, of_a[1]), 1 / inverse if inverse else math.inf


def student_t(risk: float, freedom: float) -> float:
    """The value that |t| exceeds with this probability."""
    # With t = sqrt(freedom) * tan(angle), the angle's density is a power of its cosine.
    edges = numpy.linspace(_RIGHT_ANGLE, 0, 2001)
    beyond = (numpy.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return math.sqrt(freedom) * math.tan(numpy.interp(risk, beyond / beyond[-1], edges[1:]))


def _least_ratio(top: float, top_low: float, bottom: float, bottom_high: float) -> float:
    product, near = top * bottom, top_low * (2 * top - top_low)
    root = math.sqrt(max(0, product**2 - near * bottom_high * (2 * bottom - bottom_high)))
    return near / (product + root) if product + root else 0


def _ratio_error(tops: Floats, bottoms: Floats) -> float:
    """The standard error of the ratio of their sums."""
    if len(tops) < 2:
        return 0
    residuals = tops - bottoms * tops.sum() / bottoms.sum()
    return float(math.sqrt(len(tops) * residuals.var(ddof=1)) / bottoms.sum())


def _effective_size(hits: Floats, totals: Floats) -> float:
    """The effective sample size: how many independent values would give the same precision."""
    size = float(totals.sum())
    part, error = float(hits.sum()) / size, _ratio_error(hits, totals)
    return min(size, part * (1 - part) / error**2) if 0 < part < 1 and error else size


def _angle(part: float) -> float:
    """The arcsine transform, after which a share's standard error does not depend on the share."""
    return math.asin(math.sqrt(part))


def _share(angle: float) -> float:
    return math.sin(min(max(angle, 0), _RIGHT_ANGLE)) ** 2


def estimate(
    settings: Settings, level: Level, blocks: Sequence[Samples], *, bursts: bool
) -> dict[Key, Estimate]:
    """Estimates each metric that the level has. Without `bursts`, failures are independent.

    An empty reply counts as a failure, since its speed would make a broken server look better.
    """
    # The run may have been removed since its result was read.
    if not all(block.outcomes.counts.total for block in blocks):
        return {}
    served = [_without_empty_replies(settings, block) for block in blocks]
    found: dict[Key, Estimate] = {
        (name, None): each for name, each in _rates(settings, level, blocks, served)
    }
    counts = [block.outcomes.counts for block in served]
    failed, ok = numpy.array([(each.failed, each.ok) for each in counts], float).T
    if failed.any() or ok.any():
        found[ERROR_SHARE.name, None] = share(failed, failed + ok, independent=not bursts)
    found.update(_percentiles(served))
    if len(blocks) < FEWEST_BLOCKS:
        return {key: each._replace(bounds=None) for key, each in found.items()}
    return found


def _without_empty_replies(settings: Settings, block: Samples) -> Samples:
    empty = empty_replies(settings, block)
    if not (count := int(empty.sum())):
        return block
    served = copy.copy(block)
    served.ok = {name: column[~empty] for name, column in block.ok.items()}
    served.outcomes = copy.deepcopy(block.outcomes)
    served.outcomes.ok -= count
    served.outcomes.errors["empty_reply"] += count
    return served


def _amounts(metric: RateMetric, settings: Settings, blocks: Sequence[Samples]) -> Floats:
    return numpy.array([metric.count(settings, block) or 0 for block in blocks], float)


def _rates(
    settings: Settings, level: Level, blocks: Sequence[Samples], served: Sequence[Samples]
) -> Iterator[tuple[str, Estimate]]:
    if not level.duration_s:
        return
    seconds, end_error_s = _seconds(settings, level, blocks), _end_error_s(settings, blocks)
    for metric in COMPARED_RATES:
        if (per_s := metric.of(level)) is None:
            continue
        counts = _amounts(metric, settings, served)
        if level.requests.cancelled:
            # The level's own rate also holds the work done on the requests that were cancelled.
            ended = _amounts(metric, settings, blocks).sum()
            counts[-1] += max(0, per_s * level.duration_s - ended)
        yield metric.name, rate(counts, seconds, level.duration_s, end_error_s)


def _seconds(settings: Settings, level: Level, blocks: Sequence[Samples]) -> Floats:
    """Each block's relative duration: by its latencies in a closed loop, or else by its starts."""
    starts = numpy.concatenate([block.every["start_s"] for block in blocks])
    span = float(numpy.ptp(starts))
    if span and (level.concurrency is None or settings.think_time_s):
        firsts = [block.every["start_s"][0] for block in blocks]
        return numpy.diff([*firsts, starts[-1] + span / (len(starts) - 1)])
    busy = [(block.every["wait_ms"] + block.every["elapsed_ms"]).sum() for block in blocks]
    return numpy.array(busy).clip(1e-9)


def _end_error_s(settings: Settings, blocks: Sequence[Samples]) -> float:
    """The noise in the level's duration from its last slow request, which no block shows."""
    steps = numpy.diff(numpy.concatenate([block.every["elapsed_ms"] for block in blocks])) / 1000
    # From neighbours' differences, so that a queue which keeps growing is not taken for noise.
    spread = math.sqrt((steps**2).mean() / 2) if len(steps) else 0
    # Users who each have a number of requests to send drift apart as they go.
    return spread * max(1, math.sqrt(settings.requests_per_user or 1) / 2)


def _percentiles(blocks: Sequence[Samples]) -> Iterator[tuple[Key, Estimate]]:
    for metric in COMPARED_TIMES:
        counted = [block.value_counts(metric) for block in blocks]
        if not (size := sum(counts.sum() for _, counts in counted)):
            continue
        for statistic, (fewest, fewest_blocks) in _MINIMUM_SAMPLES.items():
            found = percentile(counted, SHARES[statistic])
            enough = size >= fewest and found.blocks >= fewest_blocks
            yield (metric.name, statistic), found if enough else found._replace(bounds=None)
