"""Watches a running level of a capacity search, and ends it once it can no longer pass."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tokenrig.loadtest.capacity import quota
from tokenrig.loadtest.capacity.document import Cause, Quota
from tokenrig.loadtest.metrics.definitions import SLO_TIMES
from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.sender.messages import Pending
from tokenrig.loadtest.slo import ERRORS, Slo, read_slos
from tokenrig.store.records import CANCELLED, OK, Record

# For each statistic, the share of requests that may exceed the bound while the SLO is still met. No
# share proves that a mean is missed, so that entry is a heuristic.
ALLOWED = {"mean": 0.6, "p50": 0.5, "p90": 0.1, "p95": 0.05, "p99": 0.01, "p999": 0.001, "max": 0}
# Safety margins: a closed loop's number of requests is only projected, and a few slow requests
# prove little.
_MARGIN, _FEW = 1.5, 2
_FEWEST_QUEUED = 10


class Span(NamedTuple):
    """The times, in seconds, of a request that received at least one token."""

    start: float
    ttft: float
    elapsed: float
    ok: bool


class EarlyStop:
    """The recorder's thread calls `ended`, and the run's thread calls `should_leave`."""

    def __init__(self, settings: Settings) -> None:
        """The last load in `settings`, and their duration, must be those of this level."""
        users, self._rate = settings.loads()[-1]
        self._duration_s = settings.duration_s or 0
        self._streamed = settings.stream
        # How many requests are sent all at once when the level starts.
        self.burst = users if users and users > 1 and not settings.ramp_s else 0
        self._over: dict[Slo, set[int]] = {
            slo: set() for slo in read_slos(settings.slo) if _can_be_counted(slo)
        }
        # Why the level was ended early, and the SLO if one could no longer be met.
        self.left_for: tuple[Cause, str | None] | None = None
        self.quota: Quota | None = None
        self.refusals: Counter[Cause] = Counter()
        self.spans: list[Span] = []

    def ended(self, record: Record) -> None:
        self.quota = quota.stated(record) or self.quota
        if blamed := quota.refusal(record):
            self.refusals[blamed] += 1
        if record.ttft_ms is not None:
            times = record.start_s, record.ttft_ms / 1000, record.elapsed_ms / 1000
            self.spans.append(Span(*times, record.outcome == OK))
        for slo, over in self._over.items():
            if _is_over(slo, record):
                over.add(record.number)

    def should_leave(self, elapsed_s: float, started: int, pending: Iterable[Pending]) -> bool:
        silent = 0
        for request in pending:
            silent += request.silent
            for slo, over in self._over.items():
                waits = request.silent and slo.metric in ("ttft", "first_answer")
                if (waits or slo.metric == "latency") and request.age_ms > slo.bound:
                    over.add(request.number)
        if lost := next((slo for slo in self._over if self._lost(slo, elapsed_s, started)), None):
            self.left_for = "slo", lost.text
        elif self.refusals and not self._rate:
            # Users who are told to wait fail few requests, but they are not being served.
            self.left_for = "quota", None
        elif self._rate and self._streamed and elapsed_s >= self._duration_s:
            self.left_for = ("queue", None) if silent > max(_FEWEST_QUEUED, started / 2) else None
        return self.left_for is not None

    def _lost(self, slo: Slo, elapsed_s: float, started: int) -> bool:
        over = list(self._over[slo])
        total = started * max(1, self._duration_s / max(elapsed_s, 1e-3))
        if self._rate:
            total = max(total, self._rate * self._duration_s)
        only_the_burst = elapsed_s >= self._duration_s and started < 2 * self.burst
        if slo.metric != ERRORS and not only_the_burst:
            over = [number for number in over if number >= self.burst]
        allowed = ALLOWED[slo.statistic] if slo.statistic else slo.bound / 100
        return len(over) > _MARGIN * allowed * total + _FEW


def _can_be_counted(slo: Slo) -> bool:
    """Whether counting the requests over the bound can show that the SLO is missed.

    Gaps between chunks are pooled over all requests, so only their maximum belongs to one request.
    """
    over_gaps = slo.metric != ERRORS and SLO_TIMES[slo.metric].over_gaps
    return slo.statistic == "max" if over_gaps else slo.statistic != "min"


def _is_over(slo: Slo, record: Record) -> bool:
    if slo.metric == ERRORS:
        return record.outcome not in (OK, CANCELLED)
    value = SLO_TIMES[slo.metric].of_record(record)
    return record.outcome == OK and value is not None and value > slo.bound
