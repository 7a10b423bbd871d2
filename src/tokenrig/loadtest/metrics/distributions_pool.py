"""Ranks among the values of several blocks, without sorting millions of gaps together."""

from collections.abc import Sequence
from typing import Literal

import numpy

from tokenrig.loadtest.metrics.distributions import Floats, Integers

# Values in order, and how often each came.
Counted = tuple[Floats, Integers]

_LONGEST_STRIDE = 128
_FEW_VALUES = 500


class Pool:
    def __init__(self, blocks: Sequence[Counted]) -> None:
        self._values = [values for values, _ in blocks]
        self._reached = [numpy.append(0, counts.cumsum()) for _, counts in blocks]
        self.sizes = numpy.array([reached[-1] for reached in self._reached])
        self._stride = min(_LONGEST_STRIDE, 1 + sum(map(len, self._values)) // _FEW_VALUES)
        # Between two neighbours here, no block has more than a stride of values.
        self._posts = numpy.sort(numpy.concatenate([v[:: -self._stride] for v in self._values]))
        self._up_to_posts = self.under(self._posts, "right").sum(axis=0)

    def under(self, limits: Floats | float, side: Literal["left", "right"]) -> Integers:
        """For each block: how many values are below each limit, or with "right" not above it."""
        pairs = zip(self._values, self._reached, strict=True)
        return numpy.array([n[values.searchsorted(limits, side)] for values, n in pairs])

    def at(self, rank: int) -> float:
        """The least value has rank 0."""
        post = self._up_to_posts.searchsorted(rank, "right")
        if self._stride == 1:
            return float(self._posts[post])
        ends = self._posts[post - 1] if post else -numpy.inf, self._posts[post]
        near = [values[slice(*values.searchsorted(ends, "right"))] for values in self._values]
        ordered = numpy.sort(numpy.concatenate(near))
        return float(ordered[self.under(ordered, "right").sum(axis=0).searchsorted(rank, "right")])
