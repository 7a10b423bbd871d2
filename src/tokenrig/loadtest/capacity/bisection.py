"""Which load to try next, as a pure function of the levels so far: grow, narrow, confirm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tokenrig.loadtest.capacity.document import By, Probe

FIRST_LOAD = 1
LEAST_RATE = 0.01
# Enough for a server that gives the same verdict twice, and the most for one that doesn't.
USUAL_LEVELS, MOST_LEVELS = 12, 24
# The search ends when the lowest load that failed is within this of the highest that passed.
RESOLUTION = 1.08
# These leave room for rounding.
_STEP, _UNDER_THE_KNEE = 1.07, 0.98
_NEAR = 1.15
_SMALL_LEAP, _LEAP, _BIG_LEAP = 2, 4, 8
_PASSES_TO_DOUBT = 3


class Bracket(NamedTuple):
    passed: float | None
    failed: float | None
    confirmed: bool


def bracket(probes: Sequence[Probe]) -> Bracket:
    """A load's latest verdict stands, and no pass counts above a load that failed."""
    latest = {probe.load: probe.passed for probe in probes if probe.passed is not None}
    failed = min((load for load, passed in latest.items() if not passed), default=None)
    passed = max((load for load in latest if failed is None or load < failed), default=None)
    return Bracket(passed, failed, _verdicts(probes, passed)[-2:] == [True, True])


def next_load(probes: Sequence[Probe], by: By, most: float) -> float | None:
    """None when there is nothing more to learn."""
    if len(probes) >= MOST_LEVELS:
        return None
    low, high, confirmed = bracket(probes)
    if low is None:
        if high is None:
            return _rounded(_aim(probes, by) or FIRST_LOAD, by, most)
        return _lower(probes, by, high)
    if high is None:
        if low < most:
            return _rounded(_higher(probes, by, low), by, most)
    elif high > _above(low, by, RESOLUTION):
        between = _rounded(_between(probes, by, low, high), by, most)
        return min(max(between, low + 1), high - 1) if by == "concurrency" else between
    elif _is_doubtful(probes, high) and len(probes) + 2 - confirmed <= USUAL_LEVELS:
        return high
    return None if confirmed else low


def _verdicts(probes: Sequence[Probe], load: float | None) -> list[bool]:
    return [p.passed for p in probes if p.load == load and p.passed is not None]


def _knee(probes: Sequence[Probe]) -> float | None:
    return next((probe.knee for probe in reversed(probes) if probe.knee), None)


def _above(load: float, by: By, factor: float) -> float:
    return max(load + 1, math.floor(load * factor)) if by == "concurrency" else load * factor


def _rounded(load: float, by: By, most: float) -> float:
    if by == "concurrency":
        return int(min(max(1, load), most))
    return min(max(LEAST_RATE, float(f"{load:.3g}")), most)


def _aim(probes: Sequence[Probe], by: By) -> float | None:
    """A rate right at the knee is a toss-up."""
    knee = _knee(probes)
    return knee and knee * (_UNDER_THE_KNEE if by == "rate" else 1)


def _lower(probes: Sequence[Probe], by: By, high: float) -> float | None:
    least = 1 if by == "concurrency" else LEAST_RATE
    if high <= least or any(p.alone and p.load == high and p.passed is False for p in probes):
        # A cold server's first requests may be slow, so "none" takes a repeat too.
        return high if _verdicts(probes, high)[-2:] != [False, False] else None
    aim = _aim(probes, by)
    return _rounded(aim if aim and aim < high / _STEP else high / _LEAP, by, high)


def _higher(probes: Sequence[Probe], by: By, low: float) -> float:
    used = {probe.load: probe.used for probe in probes if probe.passed}
    leap: float = _BIG_LEAP
    if before := max((load for load in used if load < low), default=None):
        now, then = used[low] or 0, used[before] or 0
        if now > then:
            # To where the nearest SLO would give way, were its figure to go on rising as it has.
            reach = 1 + (1 - now) / (now - then) * (1 - before / low)
            least = _SMALL_LEAP if low >= _LEAP * before * _UNDER_THE_KNEE else _LEAP
            leap = min(max(least, reach), _BIG_LEAP)
    aim = _aim(probes, by)
    if aim and aim > low / _NEAR:
        return min(max(aim, _above(low, by, _STEP)), low * leap)
    return low * leap


def _between(probes: Sequence[Probe], by: By, low: float, high: float) -> float:
    middle = math.sqrt(low * high) + (0.5 if by == "concurrency" else 0)
    just_under = high / _STEP + (1 if by == "concurrency" else 0)
    if probes[-1].load == high and True in _verdicts(probes, high):
        # It passed once, so the answer is likely close by.
        return just_under
    aim = _aim(probes, by)
    if not aim or not low / _NEAR < aim < high * _NEAR:
        return middle
    aim = min(max(aim, _above(low, by, _STEP)), just_under)
    # A guess may stray from the middle only so far that halving would still end in time.
    halvings = USUAL_LEVELS - len(probes) - 2
    # Whole users don't always halve evenly, which can cost one more.
    widest = _STEP ** (2 ** (halvings - (by == "concurrency")))
    return min(max(aim, high / widest), low * widest) if high / low < widest**2 else middle


def _is_doubtful(probes: Sequence[Probe], high: float) -> bool:
    """Whether it failed only once, and nothing since has, which is how a stray failure looks."""
    if _verdicts(probes, high) != [False]:
        return False
    last = max(place for place, probe in enumerate(probes) if probe.passed is False)
    since = {probe.load for probe in probes[last + 1 :] if probe.passed}
    return probes[last].load == high and len(since) >= min(_PASSES_TO_DOUBT, high - 1 or 1)
