"""What pages and comparisons need of a level, kept so that its chunks are read only once."""

import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import msgspec

from tokenrig.loadtest.metrics import digests_packing
from tokenrig.loadtest.metrics.blocks import block_sizes, split
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.report.page.incidents import Incidents, Lookout
from tokenrig.loadtest.result import Result
from tokenrig.store.database import Database, StoreError
from tokenrig.store.digests import DigestStore
from tokenrig.store.records import Record, Transcript
from tokenrig.store.requests import Key, RequestStore, Selection
from tokenrig.store.runs import RunStore

T = TypeVar("T")

# A digest of any other kind is ignored, and made again.
_SAMPLES, _BLOCKS, _INCIDENTS = _KINDS = ("samples-2", "blocks-2", "incidents-1")


class Reading(NamedTuple):
    """One pass over a level's requests."""

    samples: Samples
    lookout: Lookout
    # As it was counted beforehand, to cut the blocks by.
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
        return self._get(result, index, _SAMPLES, digests_packing.unpack_samples)

    def blocks(self, result: Result, index: int) -> list[Samples]:
        """What `estimate` takes."""
        level = result.levels[index]
        gaps = self._get(result, index, _BLOCKS, digests_packing.unpack_histograms)
        sizes = block_sizes(level.requests.total, level.concurrency)
        return split(self.samples(result, index), sizes, gaps)

    def incidents(self, result: Result, index: int) -> Incidents:
        return self._get(result, index, _INCIDENTS, msgspec.msgpack.Decoder(Incidents).decode)

    def missing(self, result: Result) -> list[int]:
        """The levels that would be slow to ask for."""
        kept = self._store.kinds(result.id)
        return [i for i in range(len(result.levels)) if any((i, k) not in kept for k in _KINDS)]

    def make(self, result: Result, index: int) -> dict[str, bytes]:
        total = result.levels[index].requests.total
        return self.keep(result, index, _read(result, index, self._records(result, index), total))

    def read(self, result: Result, index: int, records: Iterable[Record]) -> Reading:
        """Of a level that has just ended, and is not in the result yet."""
        expected = 0
        with contextlib.suppress(StoreError):
            expected = self._requests.count(Selection(result.id, index, warmup=False))
        return _read(result, index, records, expected)

    def keep(self, result: Result, index: int, reading: Reading) -> dict[str, bytes]:
        """A store that can't take it costs only time, later."""

        def transcript(record: Record) -> Transcript | None:
            whole = self._requests.one(result.id, Key.of(record))
            return whole.transcript if whole else None

        samples, level = reading.samples, result.levels[index]
        contents = {
            _SAMPLES: digests_packing.pack_samples(samples),
            _BLOCKS: digests_packing.pack_histograms(samples.block_gaps),
            _INCIDENTS: msgspec.msgpack.encode(reading.lookout.incidents(samples, transcript)),
        }
        if reading.expected == samples.outcomes.counts.total == level.requests.total:
            with contextlib.suppress(StoreError):
                self._store.replace(result.id, index, contents)
        return contents

    def _get(self, result: Result, index: int, kind: str, unpack: Callable[[bytes], T]) -> T:
        if (content := self._store.get(result.id, index, kind)) is not None:
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                return unpack(content)
        return unpack(self.make(result, index)[kind])


def _read(result: Result, index: int, records: Iterable[Record], expected: int) -> Reading:
    lookout, (concurrency, _) = Lookout(), result.settings.loads()[index]
    samples = Samples(lookout.watch(records), block_sizes(expected, concurrency))
    return Reading(samples, lookout, expected)
