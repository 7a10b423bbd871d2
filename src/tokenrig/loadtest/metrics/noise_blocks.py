"""Cuts a level into consecutive blocks of requests. Their differences measure its noise."""

from collections import Counter
from collections.abc import Sequence

import numpy

from tokenrig.loadtest.metrics.distributions import Histogram
from tokenrig.loadtest.metrics.samples import Outcomes, Samples
from tokenrig.store.requests import FAILED

FEWEST_REQUESTS = 10
FEWEST_BLOCKS = 4
# Blocks are few and long, because a slow spell that outlasts a block is mistaken for a change.
MOST_BLOCKS = 10
_SHORTEST_BLOCK = 5


def block_sizes(total: int, concurrency: int | None) -> list[int]:
    """The number of requests in each block. A change here needs a new kind in `digests.py`."""
    count = 1
    if total >= FEWEST_REQUESTS:
        # The requests of users who go in step are served as one batch, and are one observation.
        rounds = max(1, total // (concurrency or 1))
        count = min(MOST_BLOCKS, rounds, max(FEWEST_BLOCKS, total // _SHORTEST_BLOCK))
    sizes: list[int] = numpy.diff(numpy.linspace(0, total, count + 1).round().astype(int)).tolist()
    return sizes


def split(samples: Samples, sizes: Sequence[int], gaps: Sequence[Histogram]) -> list[Samples]:
    """Each block has its columns, its counts and its gaps, and no timeline."""
    blocks = []
    start = ok_start = 0
    for size, histogram in zip(sizes, gaps, strict=True):
        block = Samples(())
        block.every = {name: all_[start : start + size] for name, all_ in samples.every.items()}
        ok, failed = (int(block.every[name].sum()) for name in ("succeeded", "failed"))
        block.ok = {name: all_[ok_start : ok_start + ok] for name, all_ in samples.ok.items()}
        cancelled = len(block.every["start_s"]) - ok - failed
        block.outcomes = Outcomes(ok, cancelled, +Counter({FAILED: failed}))
        block.gaps = histogram
        blocks.append(block)
        start, ok_start = start + size, ok_start + ok
    return blocks
