"""A run that chooses each of its levels from those before."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from tokenrig.loadtest.capacity import quota, search_pacing
from tokenrig.loadtest.capacity.bisection import MOST_LEVELS, next_load
from tokenrig.loadtest.capacity.document import Capacity, Probe, Quota
from tokenrig.loadtest.capacity.early_stop import Referee
from tokenrig.loadtest.capacity.search_answer import conclude, described, doubts
from tokenrig.loadtest.capacity.summary_text import verdict
from tokenrig.loadtest.capacity.verdict import assess, demand
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.result import Level, Status, Verdict
from tokenrig.loadtest.runner.run import Run

_LONGEST_REST_S = 1.0
# Requests that ended so may still be going on at the server.
_ABANDONED = ("timeout", "stalled")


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
        asked = search_pacing.expected(self._settings, load, like)
        self._for_quota = search_pacing.may_meet(capacity.quota, asked)
        self._rest(cool_down=self._for_quota or self._spent)
        if not self._may_go_on():
            return
        loads = {capacity.by: (*(probe.load for probe in capacity.probes), load)}
        # Stored first, so that the level's requests can be read even if the tester is killed.
        self._result = replace(self._result, settings=replace(self._result.settings, **loads))
        self._keeper.save(self._result)
        duration_s = search_pacing.duration_s(
            self._settings, load, like, repeat=load == capacity.load, for_quota=self._for_quota
        )
        # A server that goes on with abandoned requests answers a new one only after them.
        warmup = max(self._settings.warmup, bool(levels) and _left_work_behind(levels[-1]))
        settings = replace(self._settings, **loads, duration_s=duration_s, warmup=int(warmup))
        self._referee = Referee(settings)
        self._stages.adopt(settings, MOST_LEVELS, self._referee)
        self._level(len(levels))
        if len(self._result.levels) > len(levels):
            self._watcher.level_judged(verdict(self._capacity.probes[-1]))

    def _rest(self, *, cool_down: bool) -> None:
        if self._ends:
            short_s = min(_LONGEST_REST_S, (self._settings.duration_s or 0) / 10)
            self._stages.rest_until(self._ends[-1] + (quota.WINDOW_S if cool_down else short_s))

    def _review(self, index: int, samples: Samples) -> None:
        self._ends.append(time.monotonic())
        capacity, referee, settings = self._capacity, self._referee, self._settings
        level, probes = self._result.levels[index], capacity.probes
        limits = referee.quota or capacity.quota or (Quota() if referee.refusals else None)
        probe = assess(settings, level, samples, self._after_burst(index), referee, limits)
        self._spent = bool(referee.refusals) or search_pacing.may_meet(
            limits, demand(settings, level)
        )
        if self._stages.lost_load or not (self._stages.may_go_on or probe.left_early):
            probe = Probe(load=probe.load, passed=None)
        elif limits == Quota() and capacity.quota is None:
            # The levels so far shared one minute's quota, so none says what a minute holds.
            probes = [Probe(load=p.load, passed=None, left_early=p.left_early) for p in probes]
            knee = self._accepted_load(level)
            probe = Probe(load=probe.load, passed=None, left_early=probe.left_early, knee=knee)
        elif probe.passed and self._spent and not self._for_quota:
            probe = Probe(load=probe.load, passed=None, knee=probe.knee)
        levels = [*self._result.levels[:index], _with_loss(level, referee)]
        capacity = conclude(replace(capacity, quota=limits), [*probes, probe])
        capacity = described(capacity, settings, levels)
        self._result = replace(self._result, levels=levels, capacity=capacity)

    def _after_burst(self, index: int) -> Samples | None:
        level, burst = self._result.levels[index], self._referee.burst
        if not burst or level.requests.ok < 2 * burst or all(v.met for v in level.slos):
            return None
        return Samples(r for r in self._keeper.recorder.records(index) if r.number >= burst)

    def _accepted_load(self, level: Level) -> float | None:
        """The steady load that would send what was accepted in the last minute."""
        levels, since = self._result.levels, self._ends[-1] - quota.WINDOW_S
        recent = [each for each, end in zip(levels, self._ends, strict=True) if end > since]
        like = next((each for each in reversed(levels) if each.requests.ok), level)
        unit = search_pacing.expected(self._settings, 1, like)
        accepted = sum(each.requests.ok for each in recent)
        return accepted / quota.WINDOW_S / unit.requests_per_s if unit else None

    def _ending(self) -> tuple[Status, str | None]:
        status, error = super()._ending()
        # Levels that were left before any reply had ended have answered the question.
        answered = any(level.requests.ok for level in self._result.levels)
        too_slow = self._capacity.finished and self._chief_failure is None and not answered
        return ("completed", None) if status == "failed" and too_slow else (status, error)

    def _shortfall(self) -> str | None:
        if self._capacity.finished or not self._stages.out_of_tokens:
            return None
        return "--max-total-tokens ended the search early. Raise it, or give a shorter --duration."

    def _last_words(self) -> Iterator[str]:
        yield from doubts(self._capacity, self._settings, self._result.levels)
        yield from super()._last_words()


def _left_work_behind(level: Level) -> bool:
    return bool(level.requests.cancelled) or any(cause in level.errors for cause in _ABANDONED)


def _with_loss(level: Level, referee: Referee) -> Level:
    """The requests that lost an SLO may be the cancelled ones, which enter no figure."""
    _, lost = referee.left_for or (None, None)
    slos = [Verdict(v.slo, None, False) if v.met and v.slo == lost else v for v in level.slos]
    return replace(level, slos=slos)
