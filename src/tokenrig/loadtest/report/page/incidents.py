"""A level's incidents: its first failures and its slowest requests, which pages list one by one."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import msgspec

from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.report.page.formatting import clipped
from tokenrig.store.records import CANCELLED, OK, Chunks, Record, Transcript

_MOST_FAILED = 20
_MOST_SLOWEST = 10
_MOST_HEADERS = 16
_LONGEST_LINE = 300
_LONGEST_BODY = 2000


class Example(msgspec.Struct, frozen=True):
    """The details of one failed request, to pass on to whoever runs the server."""

    number: int
    warmup: bool
    facts: list[tuple[str, str]]
    body: str | None


class Incidents(msgspec.Struct, frozen=True):
    """These are stored in digests, so a change needs a new kind in `metrics/digests.py`."""

    failed: list[Record]
    slowest: list[Record]
    # The first failure of each cause, in the warm-up or after it.
    examples: dict[str, Example]
    warmup_errors: dict[str, int]
    # The level's first start, since the run began.
    origin_s: float


class IncidentCollector:
    def __init__(self) -> None:
        self._failed: list[Record] = []
        self._firsts: dict[str, Record] = {}
        self._slowest: list[tuple[float, int, Record]] = []

    def watch(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yields every record after noting it, so that the store is read only once."""
        for place, record in enumerate(records):
            if record.outcome == OK:
                if not record.warmup:
                    self._add_success(place, record)
            elif record.outcome != CANCELLED:
                self._add_failure(record)
            yield record

    def incidents(self, samples: Samples, find: Callable[[Record], Transcript | None]) -> Incidents:
        """Transcripts are the bulk of a run, so `find` is asked for the few that are quoted."""
        examples = {
            cause: _example(record, record.transcript or find(record) or Transcript())
            for cause, record in self._firsts.items()
        }
        slowest = [record for *_, record in sorted(self._slowest, reverse=True)]
        warmup_errors = dict(samples.warmup.errors)
        return Incidents(self._failed, slowest, examples, warmup_errors, samples.timeline.origin_s)

    def _add_success(self, place: int, record: Record) -> None:
        if len(self._slowest) < _MOST_SLOWEST:
            heapq.heappush(self._slowest, (record.elapsed_ms, -place, _without_text(record)))
        elif record.elapsed_ms > self._slowest[0][0]:
            heapq.heapreplace(self._slowest, (record.elapsed_ms, -place, _without_text(record)))

    def _add_failure(self, record: Record) -> None:
        if not record.warmup and len(self._failed) < _MOST_FAILED:
            self._failed.append(_without_text(record))
        self._firsts.setdefault(record.outcome, record)


def _without_text(record: Record) -> Record:
    return msgspec.structs.replace(record, chunks=Chunks(), transcript=None)


def _example(record: Record, transcript: Transcript) -> Example:
    limits = (header for header in transcript.headers.items() if _is_rate_limit_header(header[0]))
    facts = [
        ("Detail", record.detail),
        ("HTTP status", record.http_status and str(record.http_status)),
        ("Request id", record.request_id),
        *islice(limits, _MOST_HEADERS),
    ]
    shown = [(clipped(k, _LONGEST_LINE), clipped(v, _LONGEST_LINE)) for k, v in facts if v]
    body = clipped(transcript.error_body, _LONGEST_BODY) if transcript.error_body else None
    return Example(record.number, record.warmup, shown, body)


def _is_rate_limit_header(header: str) -> bool:
    """Other headers stay out of a page that is passed around: cookies are among them."""
    return "ratelimit" in header.replace("-", "") or header.startswith("retry-after")
