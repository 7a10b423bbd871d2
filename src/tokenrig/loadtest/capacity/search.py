"""The capacity search: a run that chooses each level's load from the earlier levels.

This also decides how long each level lasts and how long to rest between levels, and turns the
levels' verdicts into the answer and its warnings.
"""

import math
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tokenrig.loadtest.capacity import quota
from tokenrig.loadtest.capacity.bisection import MOST_LEVELS, bracket, next_load
from tokenrig.loadtest.capacity.document import Capacity, Probe, Quota
from tokenrig.loadtest.capacity.early_stop import ALLOWED, EarlyStop
from tokenrig.loadtest.capacity.quota import Demand
from tokenrig.loadtest.capacity.summary_text import summary, verdict
from tokenrig.loadtest.capacity.verdict import assess, demand
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.result import Level, Settings, Status, Verdict
from tokenrig.loadtest.runner.run import Run
from tokenrig.loadtest.slo import Slo, read_slos

# A level's shortest length, in multiples of one request's latency. It is enough to get past the
# opening burst of users, or to see a queue grow at a fixed rate.
_ROUNDS_OF_USERS, _ROUNDS_AT_A_RATE = 3, 5
_FEWEST_AT_A_RATE = 12
# With this many random arrivals, the actual rate is usually within 5% of the requested rate.
_FEWEST_AT_RANDOM = 400
_MOST_STRETCH = 3
_PAST_THE_WINDOW = 1.1
_FAR_FROM_THE_QUOTA = 0.5

_LONGEST_REST_S = 1.0
# The server may still be working on requests that ended in these ways.
_ABANDONED = ("timeout", "stalled")


def requests_to_show(slo: Slo) -> int:
    """The fewest requests that can test an SLO. With fewer, one bad request already breaks it."""
    allowed = ALLOWED.get(slo.statistic, 0) if slo.statistic else slo.bound / 100
    return math.ceil(1 / allowed) if allowed and slo.metric != "chunk_gap" else 1


def expected(settings: Settings, load: float, like: Level | None) -> Demand | None:
    """The demand at `load`, assuming that requests resemble those of the earlier level `like`."""
    if like is None or (known := demand(settings, like)) is None:
        return None
    scale = load / (like.concurrency or like.rate or 1)
    return known._replace(requests_per_s=known.requests_per_s * scale)


def may_meet(limits: Quota | None, asked: Demand | None) -> bool:
    taken = quota.share(limits, asked)
    return limits is not None and (taken is None or taken[0] >= _FAR_FROM_THE_QUOTA)


def level_duration_s(
    settings: Settings, load: float, like: Level | None, *, repeat: bool, for_quota: bool
) -> float:
    ramp_s = settings.ramp_s or 0
    asked_s = (settings.duration_s or 0) - ramp_s
    least_s = [asked_s, _PAST_THE_WINDOW * quota.WINDOW_S * for_quota]
    if like and like.latency_ms and (asked := expected(settings, load, like)):
        request_s = like.latency_ms.p50 / 1000
        requests = max(map(requests_to_show, read_slos(settings.slo))) if repeat else 0
        if settings.rate:
            random = settings.arrival != "constant"
            requests = max(requests, _FEWEST_AT_RANDOM if random else _FEWEST_AT_A_RATE)
            few_s = min(_FEWEST_AT_A_RATE / load, _FEWEST_AT_A_RATE * request_s)
            least_s += [_ROUNDS_AT_A_RATE * request_s, few_s]
        else:
            least_s.append(_ROUNDS_OF_USERS * load / asked.requests_per_s)
        least_s.append(min(requests / asked.requests_per_s, _MOST_STRETCH * asked_s))
    return round(ramp_s + max(least_s), 3)


def conclude(search: Capacity, probes: Sequence[Probe]) -> Capacity:
    low, high, confirmed = bracket(probes)
    latest = {p.load: index for index, p in enumerate(probes) if p.passed is not None}
    failed = None if high is None else probes[latest[high]]
    return Capacity(
        concurrency=int(low) if low and search.by == "concurrency" else None,
        rate=float(low) if low and search.by == "rate" else None,
        by=search.by,
        max=search.max,
        lowest_failed=high,
        confirmed=confirmed,
        finished=len(probes) < MOST_LEVELS and next_load(probes, search.by, search.max) is None,
        limit=failed.cause if failed else "max" if low == search.max else None,
        slo=failed.slo if failed else None,
        level=None if low is None else latest[low],
        quota=search.quota,
        probes=list(probes),
    )


def described(capacity: Capacity, settings: Settings, levels: Sequence[Level]) -> Capacity:
    level = None if capacity.level is None else levels[capacity.level]
    if level and (asked := demand(settings, level)):
        # An open loop's measured rate includes the wait for its last replies, so it is too low.
        served = asked.requests_per_s * level.requests.ok / level.requests.total
        per_min = 60 * (served if level.rate else level.requests_per_s or 0)
        tokens = per_min * asked.tokens_per_request
        capacity = replace(capacity, requests_per_min=per_min, tokens_per_min=tokens or None)
    return replace(capacity, summary=summary(capacity, evenly=settings.arrival == "constant"))


def doubts(capacity: Capacity, settings: Settings, levels: Sequence[Level]) -> Iterator[str]:
    if len(capacity.probes) >= MOST_LEVELS:
        yield (
            f"The search gave up after {MOST_LEVELS} levels, since their verdicts kept changing. "
            "Give a longer --duration."
        )
    if capacity.level is None:
        return
    level = levels[capacity.level]
    at = [probe.load == capacity.load and probe.passed for probe in capacity.probes]
    seen = sum(each.requests.total for each, same in zip(levels, at, strict=False) if same)
    if thin := [slo.text for slo in read_slos(settings.slo) if seen < requests_to_show(slo)]:
        yield (
            f"The answer rests on {seen} requests: too few to be sure of {' and '.join(thin)}. "
            "Give a longer --duration."
        )
    if capacity.probes[capacity.level].burst_excused:
        yield (
            f"At {level.label}, the SLOs were met only without each user's first request, since "
            "those all came at once. The level's own figures include them."
        )


class Search(Run):
    @property
    def _capacity(self) -> Capacity:
        assert self._result.search is not None
        return self._result.search

    def _levels(self) -> None:
        # When each level ended, and whether the last one may have used up much of a quota.
        self._ends: list[float] = []
        self._spent = False
        while self._may_go_on():
            capacity = self._capacity
            load = next_load(capacity.probes, capacity.by, capacity.max)
            if load is None:
                return
            self._try(load)

    def _try(self, load: float) -> None:
        capacity, levels = self._capacity, self._result.levels
        served = (level for level in reversed(levels) if level.requests.ok)
        like = next(served, None) if capacity.level is None else levels[capacity.level]
        asked = expected(self._settings, load, like)
        self._for_quota = may_meet(capacity.quota, asked)
        self._rest(cool_down=self._for_quota or self._spent)
        if not self._may_go_on():
            return
        loads = {capacity.by: (*(probe.load for probe in capacity.probes), load)}
        # Stored first, so that the level's requests can be read even if the tester is killed.
        self._result = replace(self._result, settings=replace(self._result.settings, **loads))
        self._result_writer.save(self._result)
        duration_s = level_duration_s(
            self._settings, load, like, repeat=load == capacity.load, for_quota=self._for_quota
        )
        # A server that keeps working on abandoned requests answers a new one only after them, so a
        # warm-up request waits until they are done.
        warmup = max(self._settings.warmup, bool(levels) and _left_work_behind(levels[-1]))
        settings = replace(self._settings, **loads, duration_s=duration_s, warmup=int(warmup))
        self._early_stop = EarlyStop(settings)
        self._stages.adopt(settings, MOST_LEVELS, self._early_stop)
        self._level(len(levels))
        if len(self._result.levels) > len(levels):
            self._watcher.level_judged(verdict(self._capacity.probes[-1]))

    def _rest(self, *, cool_down: bool) -> None:
        if self._ends:
            short_s = min(_LONGEST_REST_S, (self._settings.duration_s or 0) / 10)
            self._stages.rest_until(self._ends[-1] + (quota.WINDOW_S if cool_down else short_s))

    def _review(self, index: int, samples: Samples) -> None:
        self._ends.append(time.monotonic())
        capacity, early_stop, settings = self._capacity, self._early_stop, self._settings
        level, probes = self._result.levels[index], capacity.probes
        limits = early_stop.quota or capacity.quota or (Quota() if early_stop.refusals else None)
        probe = assess(settings, level, samples, self._after_burst(index), early_stop, limits)
        self._spent = bool(early_stop.refusals) or may_meet(limits, demand(settings, level))
        if self._stages.lost_load or not (self._stages.may_go_on or probe.left_early):
            probe = Probe(load=probe.load, passed=None)
        elif limits == Quota() and capacity.quota is None:
            # The levels so far shared one minute's quota, so none of them shows how much a minute
            # allows. Their verdicts are dropped.
            probes = [Probe(load=p.load, passed=None, left_early=p.left_early) for p in probes]
            knee = self._accepted_load(level)
            probe = Probe(load=probe.load, passed=None, left_early=probe.left_early, knee=knee)
        elif probe.passed and self._spent and not self._for_quota:
            probe = Probe(load=probe.load, passed=None, knee=probe.knee)
        levels = [*self._result.levels[:index], _with_loss(level, early_stop)]
        capacity = conclude(replace(capacity, quota=limits), [*probes, probe])
        capacity = described(capacity, settings, levels)
        self._result = replace(self._result, levels=levels, capacity=capacity)

    def _after_burst(self, index: int) -> Samples | None:
        level, burst = self._result.levels[index], self._early_stop.burst
        if not burst or level.requests.ok < 2 * burst or all(v.met for v in level.slos):
            return None
        return Samples(r for r in self._result_writer.recorder.records(index) if r.number >= burst)

    def _accepted_load(self, level: Level) -> float | None:
        """The steady load that would send what was accepted in the last minute."""
        levels, since = self._result.levels, self._ends[-1] - quota.WINDOW_S
        recent = [each for each, end in zip(levels, self._ends, strict=True) if end > since]
        like = next((each for each in reversed(levels) if each.requests.ok), level)
        unit = expected(self._settings, 1, like)
        accepted = sum(each.requests.ok for each in recent)
        return accepted / quota.WINDOW_S / unit.requests_per_s if unit else None

    def _ending(self) -> tuple[Status, str | None]:
        status, error = super()._ending()
        # If every level was ended early before any reply finished, the search still has its answer:
        # the server is too slow.
        answered = any(level.requests.ok for level in self._result.levels)
        too_slow = self._capacity.finished and self._chief_failure is None and not answered
        return ("completed", None) if status == "failed" and too_slow else (status, error)

    def _shortfall(self) -> str | None:
        if self._capacity.finished or not self._stages.out_of_tokens:
            return None
        return "--max-total-tokens ended the search early. Raise it, or give a shorter --duration."

    def _final_warnings(self) -> Iterator[str]:
        yield from doubts(self._capacity, self._settings, self._result.levels)
        yield from super()._final_warnings()


def _left_work_behind(level: Level) -> bool:
    return bool(level.requests.cancelled) or any(cause in level.errors for cause in _ABANDONED)


def _with_loss(level: Level, early_stop: EarlyStop) -> Level:
    """Marks the SLO that ended the level early as missed.

    The requests that broke it may have been cancelled, and cancelled requests enter no metric.
    """
    _, lost = early_stop.left_for or (None, None)
    slos = [Verdict(v.slo, None, False) if v.met and v.slo == lost else v for v in level.slos]
    return replace(level, slos=slos)
