"""The work that a server had done on the requests that were cancelled when a level was stopped.

The level's duration holds the time that they took, so its rates would be too low without it.
"""

from typing import NamedTuple

import numpy

from tokenrig.loadtest.metrics.distributions import Floats
from tokenrig.loadtest.metrics.samples import Samples

# How many of the last replies show how long a request was taking at the end.
_RECENT = 5
# A request that has taken this much longer than any reply did is stuck, not nearly done.
_STUCK = 1.5


class Work(NamedTuple):
    requests: float = 0
    output_tokens: float = 0


def unfinished_work(samples: Samples) -> Work:
    ok, cancelled = samples.ok, samples.cancelled
    if not len(cancelled["elapsed_ms"]):
        return Work()
    if not samples.outcomes.ok:
        return Work(0, float(numpy.nansum(cancelled["output_tokens"])))
    tokens, chunks = numpy.nansum(ok["output_tokens"]), numpy.nansum(ok["chunk_count"])
    tokens_each = tokens / samples.outcomes.ok
    if tokens and chunks:
        # A stream that is cut has no usage, so its chunks are taken to be like the others.
        came = numpy.nan_to_num(cancelled["chunk_count"]) * tokens / chunks
        came = numpy.fmin(came, cancelled["max_tokens"])
        return Work(float((came / tokens_each).clip(max=1).sum()), float(came.sum()))
    requests = float(_shares_by_time(samples).sum())
    return Work(requests, float(requests * tokens_each))


def _shares_by_time(samples: Samples) -> Floats:
    """How far each had come, where no chunks show it.

    The quickest reply shows how long the work takes. What recent ones took beyond that was a wait
    in the server's queue, in which no work was done.
    """
    latencies, elapsed = samples.ok["latency_ms"], samples.cancelled["elapsed_ms"]
    by_end = numpy.argsort(samples.ok["start_s"] + latencies / 1000)
    work_ms = max(latencies.min(), 1e-6)
    wait_ms = numpy.median(latencies[by_end[-_RECENT:]]) - work_ms
    shares = ((elapsed - wait_ms) / work_ms).clip(0, 1)
    return numpy.where(elapsed > _STUCK * latencies.max(), 0, shares)
