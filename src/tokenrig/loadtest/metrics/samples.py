"""A level's requests as columns of numbers. No text is kept, so a long run fits in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter

import numpy
from numpy.typing import ArrayLike

from tokenrig.loadtest.exchange import CLIENT_RESOURCES
from tokenrig.loadtest.metrics.definitions import TIMES, TimeMetric
from tokenrig.loadtest.metrics.distributions import (
    Counted,
    Floats,
    Histogram,
    Integers,
    counted_distribution,
    defined,
    distribution,
)
from tokenrig.loadtest.reply_text import has_unseen_tokens, is_empty
from tokenrig.loadtest.result import Counts, Distribution
from tokenrig.store.records import CANCELLED, OK, Record

SERIES = (
    # Requests when they start, and when they end.
    *("started", "succeeded", "failed"),
    # Input of successful requests at their start, and output as it came, of cancelled ones too.
    *("input_tokens", "output_tokens", "characters"),
    # Requests in flight, averaged over the second.
    "active_users",
)


def _with_metric_fields(*others: str, of_every_request: bool) -> tuple[str, ...]:
    metrics = [metric for metric in TIMES if metric.of_every_request == of_every_request]
    return tuple(dict.fromkeys(chain(others, *(metric.fields for metric in metrics))))


_OF_EVERY = _with_metric_fields(
    "start_s", "elapsed_ms", "start_delay_ms", "wait_ms", "turn", of_every_request=True
)
_OF_SUCCESSES = _with_metric_fields(
    *("start_s", "elapsed_ms", "start_delay_ms", "characters", "chunk_count"),
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "max_tokens"),
    of_every_request=False,
)
_OF_CANCELLED = ("elapsed_ms", "chunk_count", "output_tokens", "max_tokens")
_NO_FAULT_OF_THE_SERVER = (OK, CANCELLED, CLIENT_RESOURCES)
_BATCH = 256
# A batch of very long replies ends sooner, so that they are not all in memory together.
_BATCH_CHARACTERS = 2**22


class Timeline:
    """A level's activity in each second: an array for each name in `SERIES`."""

    def __init__(self) -> None:
        # The first start, in seconds since the run began.
        self.origin_s = 0.0
        self._seconds = 0
        self._series = {name: numpy.zeros(0) for name in (*SERIES, "change")}

    @classmethod
    def of(cls, origin_s: float, series: dict[str, Floats]) -> "Timeline":
        """Rebuilds a finished timeline from what `series` returned."""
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
        # A reply without chunks, such as one of hidden reasoning alone, counts at its end.
        silent = [record for record in records if not record.chunks.times_us]
        ends = self._starts(silent) + numpy.array([r.elapsed_ms for r in silent]) / 1000
        self._add("output_tokens", ends, [record.output_tokens or 0 for record in silent])

    def series(self) -> dict[str, Floats]:
        """One value for each second. The last value covers only part of a second."""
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


@dataclass
class Outcomes:
    ok: int = 0
    cancelled: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    # The detail of the first failure of each cause.
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        if record.outcome == OK:
            self.ok += 1
        elif record.outcome == CANCELLED:
            self.cancelled += 1
        else:
            self.errors[record.outcome] += 1
            self.examples.setdefault(record.outcome, record.detail or "")

    @property
    def counts(self) -> Counts:
        return Counts(self.ok, self.errors.total(), self.cancelled)


class Samples:
    """Takes one level's records in the order of their starts. Warm-up requests are only counted.

    `every` has columns for all measured requests and `ok` for the successful ones, named as in
    `Record`, with NaN for None. `ok` also has `latency_ms`, `output_tokens_per_s`, `empty` and
    `unseen_tokens`, and `every` has `succeeded` and `failed`. `block_gaps` has the gaps of each
    block, whose sizes `blocks` gives. Empty replies have no gaps.
    `cancelled` has a few columns for the requests that were in flight when the level was stopped.
    """

    def __init__(self, records: Iterable[Record], blocks: Sequence[int] = ()) -> None:
        self.outcomes: Outcomes = Outcomes()
        self.warmup: Outcomes = Outcomes()
        self.finish_reasons: Counter[str] = Counter()
        self.other_models: Counter[str] = Counter()
        self.token_sources: set[str | None] = set()
        self.gaps = Histogram()
        self.block_gaps = [Histogram() for _ in blocks]
        self.timeline = Timeline()
        every, successes = [_numbers([], _OF_EVERY)], [_numbers([], _OF_SUCCESSES)]
        cancelled = [_numbers([], _OF_CANCELLED)]
        outcomes: list[tuple[bool, bool]] = []
        empty: list[bool] = []
        unseen: list[bool] = []
        for block, batch in _batches(self._measured(records), blocks):
            outcomes += [(r.outcome == OK, r.outcome not in _NO_FAULT_OF_THE_SERVER) for r in batch]
            good = [record for record in batch if record.outcome == OK]
            every.append(_numbers(batch, _OF_EVERY))
            successes.append(_numbers(good, _OF_SUCCESSES))
            self.timeline.add_requests(batch)
            empty_now = list(map(is_empty, good))
            empty += empty_now
            unseen += map(has_unseen_tokens, good)
            self._add_successes(good, empty_now, block)
            if cut := [record for record in batch if record.outcome == CANCELLED]:
                cancelled.append(_numbers(cut, _OF_CANCELLED))
                self.timeline.add_chunks(cut, *_chunk_times(cut))
        self.cancelled: dict[str, Floats] = dict(
            zip(_OF_CANCELLED, numpy.concatenate(cancelled).T, strict=True)
        )
        self.every: dict[str, Floats] = dict(
            zip(_OF_EVERY, numpy.concatenate(every).T, strict=True)
        )
        self.ok: dict[str, Floats] = dict(
            zip(_OF_SUCCESSES, numpy.concatenate(successes).T, strict=True)
        )
        self.every["succeeded"], self.every["failed"] = (
            numpy.array(outcomes, float).reshape(-1, 2).T
        )
        self.ok["empty"] = numpy.array(empty, float)
        self.ok["unseen_tokens"] = numpy.array(unseen, float)
        # A reply that came all at once shows nothing of the pace at which it was made.
        self.ok["tpot_ms"][self.ok["tpot_ms"] == 0] = numpy.nan
        latency = self.ok["latency_ms"] = self.ok["elapsed_ms"]
        self.ok["output_tokens_per_s"] = self.ok["output_tokens"] * 1000 / latency.clip(1e-6)

    @property
    def duration_s(self) -> float | None:
        """From the first start to the last end."""
        starts = self.every["start_s"]
        ends = starts + self.every["elapsed_ms"] / 1000
        return round(float(ends.max() - starts.min()), 9) if len(starts) else None

    def total(self, column: str) -> int | None:
        """The sum over the successful requests, or None if any of them lacks the count."""
        total = self.ok[column].sum()
        return None if numpy.isnan(total) else int(total)

    def distribution(self, metric: TimeMetric) -> Distribution | None:
        if metric.over_gaps:
            return counted_distribution(*self.gaps.milliseconds())
        return distribution(metric.values(self))

    def value_counts(self, metric: TimeMetric) -> Counted:
        if metric.over_gaps:
            return self.gaps.milliseconds()
        return numpy.unique(defined(metric.values(self)), return_counts=True)

    def _measured(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            (self.warmup if record.warmup else self.outcomes).add(record)
            if not record.warmup:
                yield record

    def _add_successes(
        self, records: Sequence[Record], empty: list[bool], block: int | None
    ) -> None:
        self.finish_reasons.update(filter(None, (record.finish_reason for record in records)))
        self.token_sources.update(record.token_source for record in records)
        self.other_models.update(filter(None, (record.chunks.other_model for record in records)))
        owners, times_us = _chunk_times(records)
        streamed = numpy.array([record.chunk_count is not None for record in records], bool)
        timed = streamed & ~numpy.array(empty, bool)
        within_one = (owners[1:] == owners[:-1]) & timed[owners[1:]]
        gaps = numpy.diff(times_us)[within_one]
        self.gaps.add(gaps)
        if block is not None:
            self.block_gaps[block].add(gaps)
        self.timeline.add_chunks(records, owners, times_us)


def _chunk_times(records: Sequence[Record]) -> tuple[Integers, Integers]:
    """For every chunk, the place of its record, and its time since that record's start."""
    times = [record.chunks.times_us for record in records]
    counts = numpy.array(list(map(len, times)), numpy.int64)
    times_us = numpy.fromiter(chain.from_iterable(times), numpy.int64)
    return numpy.repeat(numpy.arange(len(records)), counts), times_us


def _batches(
    records: Iterator[Record], blocks: Sequence[int]
) -> Iterator[tuple[int | None, list[Record]]]:
    """Batches that never span two blocks, each with its block's index, or None after the last."""
    for block, size in (*enumerate(blocks), (None, None)):
        batch: list[Record] = []
        characters = 0
        for record in islice(records, size):
            batch.append(record)
            characters += record.characters
            if len(batch) == _BATCH or characters >= _BATCH_CHARACTERS:
                yield block, batch
                batch, characters = [], 0
        if batch:
            yield block, batch


def _numbers(records: Sequence[Record], names: tuple[str, ...]) -> Floats:
    return numpy.array(list(map(attrgetter(*names), records)), float).reshape(-1, len(names))
