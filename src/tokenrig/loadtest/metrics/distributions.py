"""Distributions of plain or of counted values. Percentiles interpolate linearly."""

from collections.abc import Sequence
from typing import Literal

import numpy
from numpy.typing import ArrayLike, NDArray

from tokenrig.loadtest.result import Distribution

Floats = NDArray[numpy.float64]
Integers = NDArray[numpy.int64]

# In the order of a distribution's fields after the mean.
SHARES = {"min": 0, "p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p999": 0.999, "max": 1}


def defined(values: ArrayLike) -> Floats:
    """Drops NaN, which stands for a value that a request doesn't have."""
    numbers: Floats = numpy.asarray(values, float)
    return numbers.compress(~numpy.isnan(numbers))


def distribution(values: ArrayLike) -> Distribution | None:
    ordered = numpy.sort(defined(values))
    return counted_distribution(ordered, numpy.ones(len(ordered), numpy.int64))


def counted_distribution(ordered: Floats, counts: Integers) -> Distribution | None:
    if not len(ordered):
        return None
    reached = numpy.cumsum(counts)
    ranks = numpy.array(list(SHARES.values())) * (reached[-1] - 1)
    below = ordered[numpy.searchsorted(reached, numpy.floor(ranks), "right")]
    above = ordered[numpy.searchsorted(reached, numpy.ceil(ranks), "right")]
    points = below + (above - below) * (ranks % 1)
    mean = (ordered * counts).sum() / reached[-1]
    return Distribution(*(round(float(value), 6) for value in (mean, *points)))


class Histogram:
    """Counts whole microseconds exactly, in memory that grows only with the distinct values."""

    def __init__(self) -> None:
        self._values: Integers = numpy.zeros(0, numpy.int64)
        self._counts: Integers = numpy.zeros(0, numpy.int64)
        self._unmerged: list[Integers] = []
        self._unmerged_size = 0

    @classmethod
    def of(cls, values: Integers, counts: Integers) -> "Histogram":
        histogram = cls()
        histogram._values, histogram._counts = values, counts
        return histogram

    def add(self, microseconds: Integers) -> None:
        self._unmerged.append(microseconds)
        self._unmerged_size += len(microseconds)
        # Merging no more often than this keeps the whole work near linear.
        if self._unmerged_size > max(2**18, len(self._values)):
            self._merge()

    def microseconds(self) -> tuple[Integers, Integers]:
        """The distinct values in order, and how often each came."""
        self._merge()
        return self._values, self._counts

    def milliseconds(self) -> tuple[Floats, Integers]:
        values, counts = self.microseconds()
        return values / 1000, counts

    def _merge(self) -> None:
        if not self._unmerged:
            return
        new, new_counts = numpy.unique(numpy.concatenate(self._unmerged), return_counts=True)
        values, places = numpy.unique(numpy.append(self._values, new), return_inverse=True)
        counts = numpy.bincount(places, numpy.append(self._counts, new_counts))
        self._values, self._counts = values, counts.astype(numpy.int64)
        self._unmerged, self._unmerged_size = [], 0


# Values in order, and how often each came.
Counted = tuple[Floats, Integers]

_LONGEST_STRIDE = 128
_FEW_VALUES = 500


class PooledBlocks:
    """Finds values by their rank among several sorted blocks, without merging the blocks."""

    def __init__(self, blocks: Sequence[Counted]) -> None:
        self._values = [values for values, _ in blocks]
        self._reached = [numpy.append(0, counts.cumsum()) for _, counts in blocks]
        self.sizes = numpy.array([reached[-1] for reached in self._reached])
        self._stride = min(_LONGEST_STRIDE, 1 + sum(map(len, self._values)) // _FEW_VALUES)
        # A sparse index: between two neighbouring markers, no block has over a stride of values.
        self._markers = numpy.sort(numpy.concatenate([v[:: -self._stride] for v in self._values]))
        self._up_to_markers = self.under(self._markers, "right").sum(axis=0)

    def under(self, limits: Floats | float, side: Literal["left", "right"]) -> Integers:
        """For each block: how many values are below each limit, or with "right" not above it."""
        pairs = zip(self._values, self._reached, strict=True)
        return numpy.array([n[values.searchsorted(limits, side)] for values, n in pairs])

    def at(self, rank: int) -> float:
        """The value with this rank in all blocks together. The least has rank 0."""
        marker = self._up_to_markers.searchsorted(rank, "right")
        if self._stride == 1:
            return float(self._markers[marker])
        ends = self._markers[marker - 1] if marker else -numpy.inf, self._markers[marker]
        near = [values[slice(*values.searchsorted(ends, "right"))] for values in self._values]
        ordered = numpy.sort(numpy.concatenate(near))
        return float(ordered[self.under(ordered, "right").sum(axis=0).searchsorted(rank, "right")])
