"""A level's figures, each with its noise."""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy

from tokenrig.loadtest.metrics import estimates_intervals
from tokenrig.loadtest.metrics.blocks import FEWEST_BLOCKS, FEWEST_REQUESTS, MOST_BLOCKS
from tokenrig.loadtest.metrics.comparison import ERROR_SHARE
from tokenrig.loadtest.metrics.distributions import SHARES, Floats, defined
from tokenrig.loadtest.metrics.distributions_pool import Counted
from tokenrig.loadtest.metrics.estimates_intervals import Estimate
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.metrics.slo_check import empty_replies, good_requests
from tokenrig.loadtest.result import Level, Settings

# A figure and its statistic.
Key = tuple[str, str | None]

# The fewest values, and the fewest blocks that hold some.
_NEEDS = {"p50": (FEWEST_REQUESTS, FEWEST_BLOCKS), "p95": (100, MOST_BLOCKS)}
_TIMES = ("ttft_ms", "tpot_ms", "latency_ms", "chunk_gap_ms")


def estimate(
    settings: Settings, level: Level, blocks: Sequence[Samples], *, bursts: bool
) -> dict[Key, Estimate]:
    """The figures that the level has. Without `bursts`, every failure counts as its own event.

    An empty reply counts as a failure, since its speed would make a broken server look better.
    """
    # The run may have been removed since its result was read.
    if not all(block.outcomes.counts.total for block in blocks):
        return {}
    served = [_without_empty_replies(settings, block) for block in blocks]
    found: dict[Key, Estimate] = {
        (figure, None): each for figure, each in _rates(settings, level, blocks, served)
    }
    counts = [block.outcomes.counts for block in served]
    failed, ok = numpy.array([(each.failed, each.ok) for each in counts], float).T
    if failed.any() or ok.any():
        found[ERROR_SHARE, None] = estimates_intervals.share(
            failed, failed + ok, independent=not bursts
        )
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


def _amounts(
    settings: Settings, level: Level, blocks: Sequence[Samples]
) -> dict[str, Sequence[float]]:
    amounts: dict[str, Sequence[float]] = {
        "requests_per_s": [block.outcomes.counts.ok for block in blocks]
    }
    if level.output_tokens_per_s is not None:
        amounts["output_tokens_per_s"] = [block.ok["output_tokens"].sum() for block in blocks]
    if settings.slo:
        amounts["goodput_per_s"] = [good_requests(settings, block) for block in blocks]
    return amounts


def _rates(
    settings: Settings, level: Level, blocks: Sequence[Samples], served: Sequence[Samples]
) -> Iterator[tuple[str, Estimate]]:
    if not level.duration_s:
        return
    seconds, end_error_s = _seconds(settings, level, blocks), _end_error_s(settings, blocks)
    for figure, each in _amounts(settings, level, served).items():
        counts = numpy.array(each, float)
        if level.requests.cancelled:
            # The level's own rate also holds the work done on the requests that were cancelled.
            ended = sum(_amounts(settings, level, blocks)[figure])
            counts[-1] += max(0, (getattr(level, figure) or 0) * level.duration_s - ended)
        yield figure, estimates_intervals.rate(counts, seconds, level.duration_s, end_error_s)


def _seconds(settings: Settings, level: Level, blocks: Sequence[Samples]) -> Floats:
    """What sets the pace: the replies in a closed loop, and otherwise the starts."""
    starts = numpy.concatenate([block.every["start_s"] for block in blocks])
    span = float(numpy.ptp(starts))
    if span and (level.concurrency is None or settings.think_time_s):
        firsts = [block.every["start_s"][0] for block in blocks]
        return numpy.diff([*firsts, starts[-1] + span / (len(starts) - 1)])
    busy = [(block.every["wait_ms"] + block.every["elapsed_ms"]).sum() for block in blocks]
    return numpy.array(busy).clip(1e-9)


def _end_error_s(settings: Settings, blocks: Sequence[Samples]) -> float:
    """A level lasts until its last straggler ends, which no block shows."""
    steps = numpy.diff(numpy.concatenate([block.every["elapsed_ms"] for block in blocks])) / 1000
    # From neighbours' differences, so that a queue which keeps growing is not taken for noise.
    spread = math.sqrt((steps**2).mean() / 2) if len(steps) else 0
    # Users who each have a number of requests to send drift apart as they go.
    return spread * max(1, math.sqrt(settings.requests_per_user or 1) / 2)


def _percentiles(blocks: Sequence[Samples]) -> Iterator[tuple[Key, Estimate]]:
    for figure in _TIMES:
        counted = [_counted(block, figure) for block in blocks]
        if not (size := sum(counts.sum() for _, counts in counted)):
            continue
        for statistic, (fewest, fewest_blocks) in _NEEDS.items():
            found = estimates_intervals.percentile(counted, SHARES[statistic])
            enough = size >= fewest and found.blocks >= fewest_blocks
            yield (figure, statistic), found if enough else found._replace(bounds=None)


def _counted(block: Samples, figure: str) -> Counted:
    if figure == "chunk_gap_ms":
        return block.gaps.milliseconds()
    values, counts = numpy.unique(defined(block.ok[figure]), return_counts=True)
    return values, counts.astype(numpy.int64)
