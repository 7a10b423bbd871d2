"""What a level's times show of the server's queue."""

from collections.abc import Sequence

import numpy

from tokenrig.loadtest.capacity.early_stop import Span
from tokenrig.loadtest.metrics.distributions import Floats

_FEWEST = 8
# Waits grow by this many seconds a second when the rate is as far above what is served.
_LEAST_SLOPE = 0.03
# Standard errors of a quarter's mean, by which the medians of two quarters seldom differ by chance.
_SURE = 5
_MOST_OF_A_PREFILL = 0.8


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
