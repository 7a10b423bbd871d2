"""Digests: what pages and comparisons need of a level, cached in the database.

Making one reads every chunk of the level, which is slow, so it is done once.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import numpy

from tokenrig.loadtest.metrics.definitions import TIMES
from tokenrig.loadtest.metrics.distributions import Floats, Histogram
from tokenrig.loadtest.metrics.noise_blocks import block_sizes, split
from tokenrig.loadtest.metrics.samples import Outcomes, Samples, Timeline
from tokenrig.loadtest.report.page.incidents import IncidentCollector, Incidents
from tokenrig.loadtest.result import Result
from tokenrig.store.database import Database, StoreError
from tokenrig.store.digests import DigestStore
from tokenrig.store.records import Record, Transcript
from tokenrig.store.requests import RequestFilter, RequestKey, RequestStore
from tokenrig.store.runs import RunStore

_Columns = dict[str, bytes]
# Distinct microseconds, and how often each came.
_Counted = tuple[bytes, bytes]

T = TypeVar("T")

# The number is the format's version. A digest of any other kind is ignored, and made again.
_SAMPLES, _BLOCKS, _INCIDENTS = _KINDS = ("samples-2", "blocks-2", "incidents-1")


class _Outcomes(msgspec.Struct, frozen=True):
    ok: int
    cancelled: int
    errors: dict[str, int]
    examples: dict[str, str]


class _Samples(msgspec.Struct, frozen=True):
    outcomes: _Outcomes
    warmup: _Outcomes
    finish_reasons: dict[str, int]
    token_sources: set[str | None]
    gaps: _Counted
    origin_s: float
    timeline: _Columns
    every: _Columns
    ok: _Columns
    cancelled: _Columns = {}
    other_models: dict[str, int] = {}


def pack_samples(samples: Samples) -> bytes:
    packed = _Samples(
        _pack_outcomes(samples.outcomes),
        _pack_outcomes(samples.warmup),
        dict(samples.finish_reasons),
        samples.token_sources,
        _pack_histogram(samples.gaps),
        samples.timeline.origin_s,
        _pack_columns(samples.timeline.series()),
        _pack_columns(samples.every),
        _pack_columns(samples.ok),
        _pack_columns(samples.cancelled),
        dict(samples.other_models),
    )
    return msgspec.msgpack.encode(packed)


def unpack_samples(content: bytes) -> Samples:
    packed, samples = msgspec.msgpack.decode(content, type=_Samples), Samples(())
    samples.outcomes, samples.warmup = map(_unpack_outcomes, (packed.outcomes, packed.warmup))
    samples.finish_reasons = Counter(packed.finish_reasons)
    samples.token_sources = packed.token_sources
    samples.gaps = _unpack_histogram(packed.gaps)
    samples.timeline = Timeline.of(packed.origin_s, _unpack_columns(packed.timeline))
    samples.every, samples.ok = _unpack_columns(packed.every), _unpack_columns(packed.ok)
    for metric in TIMES:
        if not {*metric.fields} <= {*(samples.every if metric.of_every_request else samples.ok)}:
            # `Digests` answers this by making the digest again.
            raise ValueError(f"The digest is older than the metric {metric.name}.")
    samples.cancelled |= _unpack_columns(packed.cancelled)
    samples.other_models = Counter(packed.other_models)
    return samples


def pack_histograms(histograms: Sequence[Histogram]) -> bytes:
    return msgspec.msgpack.encode(list(map(_pack_histogram, histograms)))


def unpack_histograms(content: bytes) -> list[Histogram]:
    return list(map(_unpack_histogram, msgspec.msgpack.decode(content, type=list[_Counted])))


def _pack_outcomes(outcomes: Outcomes) -> _Outcomes:
    return _Outcomes(outcomes.ok, outcomes.cancelled, dict(outcomes.errors), outcomes.examples)


def _unpack_outcomes(packed: _Outcomes) -> Outcomes:
    return Outcomes(packed.ok, packed.cancelled, Counter(packed.errors), packed.examples)


def _pack_histogram(histogram: Histogram) -> _Counted:
    values, counts = histogram.microseconds()
    return values.astype("<i8").tobytes(), counts.astype("<i8").tobytes()


def _unpack_histogram(packed: _Counted) -> Histogram:
    values, counts = (numpy.frombuffer(part, "<i8") for part in packed)
    return Histogram.of(values, counts)


def _pack_columns(columns: Mapping[str, Floats]) -> _Columns:
    return {name: values.astype("<f8").tobytes() for name, values in columns.items()}


def _unpack_columns(packed: _Columns) -> dict[str, Floats]:
    return {name: numpy.frombuffer(content, "<f8") for name, content in packed.items()}


class LevelScan(NamedTuple):
    """What one pass over a level's requests gathered."""

    samples: Samples
    collector: IncidentCollector
    # The number of requests, counted before the pass, from which the blocks' sizes were taken.
    expected: int


class Digests:
    """A digest that is missing or damaged is made when asked for, which reads every chunk."""

    def __init__(
        self, database: Database, records: Callable[[Result, int], Iterable[Record]] | None = None
    ) -> None:
        runs = RunStore(database)
        self._records = records or (lambda result, index: runs.records(result.id, index))
        self._store, self._requests = DigestStore(database), RequestStore(database)

    def samples(self, result: Result, index: int) -> Samples:
        return self._get(result, index, _SAMPLES, unpack_samples)

    def blocks(self, result: Result, index: int) -> list[Samples]:
        """The level's samples, cut into the blocks that `estimate` takes."""
        level = result.levels[index]
        gaps = self._get(result, index, _BLOCKS, unpack_histograms)
        sizes = block_sizes(level.requests.total, level.concurrency)
        return split(self.samples(result, index), sizes, gaps)

    def incidents(self, result: Result, index: int) -> Incidents:
        return self._get(result, index, _INCIDENTS, msgspec.msgpack.Decoder(Incidents).decode)

    def missing(self, result: Result) -> list[int]:
        """The indexes of the levels that have no digest yet."""
        kept = self._store.kinds(result.id)
        return [i for i in range(len(result.levels)) if any((i, k) not in kept for k in _KINDS)]

    def make(self, result: Result, index: int) -> dict[str, bytes]:
        total = result.levels[index].requests.total
        return self.keep(result, index, _scan(result, index, self._records(result, index), total))

    def read(self, result: Result, index: int, records: Iterable[Record]) -> LevelScan:
        """Scans a level that has just ended, and is not in the result yet."""
        expected = 0
        with contextlib.suppress(StoreError):
            expected = self._requests.count(RequestFilter(result.id, index, warmup=False))
        return _scan(result, index, records, expected)

    def keep(self, result: Result, index: int, scan: LevelScan) -> dict[str, bytes]:
        """Stores and returns the digest. If it can't be stored, it is made again when needed."""

        def transcript(record: Record) -> Transcript | None:
            whole = self._requests.one(result.id, RequestKey.of(record))
            return whole.transcript if whole else None

        samples, level = scan.samples, result.levels[index]
        contents = {
            _SAMPLES: pack_samples(samples),
            _BLOCKS: pack_histograms(samples.block_gaps),
            _INCIDENTS: msgspec.msgpack.encode(scan.collector.incidents(samples, transcript)),
        }
        if scan.expected == samples.outcomes.counts.total == level.requests.total:
            with contextlib.suppress(StoreError):
                self._store.replace(result.id, index, contents)
        return contents

    def _get(self, result: Result, index: int, kind: str, unpack: Callable[[bytes], T]) -> T:
        if (content := self._store.get(result.id, index, kind)) is not None:
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                return unpack(content)
        return unpack(self.make(result, index)[kind])


def _scan(result: Result, index: int, records: Iterable[Record], expected: int) -> LevelScan:
    collector, (concurrency, _) = IncidentCollector(), result.settings.loads()[index]
    samples = Samples(collector.watch(records), block_sizes(expected, concurrency))
    return LevelScan(samples, collector, expected)
