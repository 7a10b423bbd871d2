"""What happened in each second of a level."""

from collections.abc import Sequence
from itertools import chain

import numpy
from numpy.typing import ArrayLike

from tokenrig.loadtest.metrics.distributions import Floats, Integers
from tokenrig.store.records import CANCELLED, OK, Record

SERIES = (
    # Requests when they start, and when they end.
    *("started", "succeeded", "failed"),
    # Input of successful requests at their start, and output as it came, of cancelled ones too.
    *("input_tokens", "output_tokens", "characters"),
    # Requests in flight, averaged over the second.
    "active_users",
)


class Timeline:
    def __init__(self) -> None:
        # The first start, in seconds since the run began.
        self.origin_s = 0.0
        self._seconds = 0
        self._series = {name: numpy.zeros(0) for name in (*SERIES, "change")}

    @classmethod
    def of(cls, origin_s: float, series: dict[str, Floats]) -> "Timeline":
        """A finished one, from what `series` gave."""
        timeline = cls()
        timeline.origin_s, timeline._seconds = origin_s, len(series["started"])
        timeline._series |= series
        return timeline

    def add_requests(self, records: Sequence[Record]) -> None:
        if not self._seconds:
            self.origin_s = min(record.start_s for record in records)
        starts = self._starts(records)
        ends = starts + numpy.array([record.elapsed_ms for record in records]) / 1000
        good = numpy.array([record.outcome == OK for record in records])
        failed = [record.outcome not in (OK, CANCELLED) for record in records]
        self._seconds = max(self._seconds, int(ends.max()) + 1)
        self._add("started", starts, 1)
        self._add("succeeded", ends, good)
        self._add("failed", ends, failed)
        self._add("input_tokens", starts, good * [record.input_tokens or 0 for record in records])
        # Whole seconds come from a running sum of "change", and the two ends correct that.
        for times, sign in ((starts, 1), (ends, -1)):
            self._add("change", times, sign)
            self._add("active_users", times, -sign * (times % 1))

    def add_chunks(self, records: Sequence[Record], owners: Integers, times_us: Integers) -> None:
        """`owners` gives each chunk's record. A request's tokens are spread over its chunks."""
        times = self._starts(records)[owners] + times_us / 1e6
        pieces = chain.from_iterable(record.chunks.pieces() for record in records)
        self._add("characters", times, numpy.fromiter(map(len, pieces), float))
        each = [(r.output_tokens or 0) / max(1, len(r.chunks.times_us)) for r in records]
        self._add("output_tokens", times, numpy.array(each)[owners])
        # Such as a reply of hidden reasoning alone.
        silent = [record for record in records if not record.chunks.times_us]
        ends = self._starts(silent) + numpy.array([r.elapsed_ms for r in silent]) / 1000
        self._add("output_tokens", ends, [record.output_tokens or 0 for record in silent])

    def series(self) -> dict[str, Floats]:
        """One value for each second, of which the last is only a part."""
        found = {name: _padded(self._series[name], self._seconds) for name in self._series}
        found["active_users"] = (found["active_users"] + found.pop("change").cumsum()).clip(0)
        return found

    def _starts(self, records: Sequence[Record]) -> Floats:
        return numpy.array([max(0, record.start_s - self.origin_s) for record in records], float)

    def _add(self, name: str, times: Floats, amounts: ArrayLike) -> None:
        weights = numpy.broadcast_to(numpy.asarray(amounts, float), times.shape)
        sums = numpy.bincount(times.astype(numpy.int64).clip(0, self._seconds - 1), weights)
        total = self._series[name] = _padded(self._series[name], self._seconds)
        total[: len(sums)] += sums


def _padded(values: Floats, size: int) -> Floats:
    return values if len(values) >= size else numpy.append(values, numpy.zeros(size - len(values)))
