"""When the requests of an open loop are due, in seconds from its start."""

import math
import random
from collections.abc import Iterator
from itertools import accumulate, count

from tokenrig.loadtest.result import Arrival


def arrivals(
    rate: float, arrival: Arrival, burstiness: float | None, ramp_s: float | None, seed: str
) -> Iterator[float]:
    """The first is at once. In a ramp, the rate rises evenly from nothing."""
    if arrival == "constant":
        # Adding up gaps would gather rounding, and put one request too many into a duration.
        times = (place / rate for place in count())
    else:
        chance, shape = random.Random(seed), burstiness or 1
        gaps = (chance.gammavariate(shape, 1 / (shape * rate)) for _ in count())
        times = (time for time in accumulate(gaps, initial=0.0))
    return (_ramped(time, ramp_s) for time in times) if ramp_s else times


def _ramped(time_s: float, ramp_s: float) -> float:
    # A ramp holds as many requests as half its time would at the full rate.
    return math.sqrt(2 * ramp_s * time_s) if time_s < ramp_s / 2 else time_s + ramp_s / 2
