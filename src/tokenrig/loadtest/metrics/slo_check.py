"""Checks a level against its SLOs, and counts the requests that make up its goodput."""

import numpy
from numpy.typing import ArrayLike, NDArray

from tokenrig.loadtest.exchange import CLIENT_RESOURCES
from tokenrig.loadtest.metrics.definitions import SLO_TIMES, TimeMetric
from tokenrig.loadtest.metrics.distributions import Floats, distribution
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.result import Settings, Verdict
from tokenrig.loadtest.slo import ERRORS, Slo, read_slos


def empty_replies(settings: Settings, samples: Samples) -> NDArray[numpy.bool_]:
    """Marks the successful requests whose reply was empty, and so of no use however fast."""
    return numpy.asarray((samples.ok["empty"] == 1) & (settings.endpoint != "embeddings"))


def judge(slo: Slo, settings: Settings, samples: Samples) -> Verdict:
    """An empty reply counts as an error, and its times don't count."""
    value = _value(slo, samples, empty_replies(settings, samples))
    return Verdict(slo.text, value, value is not None and bool(_within(slo, value)))


def good_requests(settings: Settings, samples: Samples) -> int:
    """Counts the requests that succeeded, were not empty, and met every bound on a time."""
    good = ~empty_replies(settings, samples)
    for slo in read_slos(settings.slo):
        if slo.metric == ERRORS:
            continue
        metric = SLO_TIMES[slo.metric]
        times = _of_each_request(metric, samples)
        met = _within(slo, times)
        if metric.between_chunks:
            # A stream that has no such time, such as one of one chunk, did not miss the bound.
            met |= numpy.isnan(times) & (samples.ok["chunk_count"] > 0)
        good &= met
    return int(good.sum())


def _value(slo: Slo, samples: Samples, empty: NDArray[numpy.bool_]) -> float | None:
    if slo.statistic is None:
        counts = samples.outcomes.counts
        failed = counts.failed - samples.outcomes.errors[CLIENT_RESOURCES]
        ended = counts.ok + failed
        return 100 * (failed + int(empty.sum())) / ended if ended else None
    metric = SLO_TIMES[slo.metric]
    if metric.over_gaps:
        found = samples.distribution(metric)
    else:
        found = distribution(_of_each_request(metric, samples)[~empty])
    return None if found is None else float(getattr(found, slo.statistic))


def _of_each_request(metric: TimeMetric, samples: Samples) -> Floats:
    times = metric.values(samples)
    if metric.between_chunks:
        return times
    # Count from when the request was due, since a real user would have waited from then.
    return times + numpy.nan_to_num(samples.ok["start_delay_ms"])


def _within(slo: Slo, values: ArrayLike) -> NDArray[numpy.bool_]:
    return numpy.asarray((numpy.less_equal if slo.or_equal else numpy.less)(values, slo.bound))
