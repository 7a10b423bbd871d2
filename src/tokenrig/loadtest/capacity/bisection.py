"""Chooses the next load of a capacity search, as a pure function of the levels so far.

The search raises the load until a level fails, bisects between the highest pass and the lowest
failure, and repeats the answer to confirm it. The "knee" is an estimate of the load at which the
server or its quota is full, and is used as a guess where there is one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tokenrig.loadtest.capacity.document import By, Probe

FIRST_LOAD = 1
LEAST_RATE = 0.01
# USUAL_LEVELS is enough if the server gives the same verdict whenever a load is repeated.
# MOST_LEVELS ends the search if it doesn't.
USUAL_LEVELS, MOST_LEVELS = 12, 24
# The search ends when the lowest failed load is within this factor of the highest passed load.
RESOLUTION = 1.08
# These factors leave room for the rounding of loads.
_STEP, _UNDER_THE_KNEE = 1.07, 0.98
_NEAR = 1.15
_SMALL_LEAP, _LEAP, _BIG_LEAP = 2, 4, 8
_PASSES_TO_DOUBT = 3


class Bracket(NamedTuple):
    passed: float | None
    failed: float | None
    confirmed: bool


def bracket(probes: Sequence[Probe]) -> Bracket:
    """The highest load that passed, the lowest that failed, and whether the pass was repeated.

    Only a load's latest verdict counts, and a pass above a failed load is ignored.
    """
    latest = {probe.load: probe.passed for probe in probes if probe.passed is not None}
    failed = min((load for load, passed in latest.items() if not passed), default=None)
    passed = max((load for load in latest if failed is None or load < failed), default=None)
    return Bracket(passed, failed, _verdicts(probes, passed)[-2:] == [True, True])


def next_load(probes: Sequence[Probe], by: By, most: float) -> float | None:
    """The load to try next, or None when the search is over."""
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
    """The load that the knee suggests. A rate aims just below, since at the knee it may fail."""
    knee = _knee(probes)
    return knee and knee * (_UNDER_THE_KNEE if by == "rate" else 1)


def _lower(probes: Sequence[Probe], by: By, high: float) -> float | None:
    least = 1 if by == "concurrency" else LEAST_RATE
    if high <= least or any(p.alone and p.load == high and p.passed is False for p in probes):
        # A cold server's first requests may be slow, so the lowest load must fail twice before we
        # conclude that no load passes.
        return high if _verdicts(probes, high)[-2:] != [False, False] else None
    aim = _aim(probes, by)
    return _rounded(aim if aim and aim < high / _STEP else high / _LEAP, by, high)


def _higher(probes: Sequence[Probe], by: By, low: float) -> float:
    used = {probe.load: probe.used for probe in probes if probe.passed}
    leap: float = _BIG_LEAP
    if before := max((load for load in used if load < low), default=None):
        now, then = used[low] or 0, used[before] or 0
        if now > then:
            # Extrapolate from the last two passes to the load at which the tightest SLO would be
            # missed.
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
        # The load that just failed passed earlier, so the answer is probably close to it.
        return just_under
    aim = _aim(probes, by)
    if not aim or not low / _NEAR < aim < high * _NEAR:
        return middle
    aim = min(max(aim, _above(low, by, _STEP)), just_under)
    # The guess may differ from the midpoint only so much that plain bisection could still finish
    # within USUAL_LEVELS.
    halvings = USUAL_LEVELS - len(probes) - 2
    # A whole number of users can't always be halved evenly, which can cost one more level.
    widest = _STEP ** (2 ** (halvings - (by == "concurrency")))
    return min(max(aim, high / widest), low * widest) if high / low < widest**2 else middle


def _is_doubtful(probes: Sequence[Probe], high: float) -> bool:
    """Whether the failure at `high` may be a fluke: it failed once, and later loads all passed."""
    if _verdicts(probes, high) != [False]:
        return False
    last = max(place for place, probe in enumerate(probes) if probe.passed is False)
    since = {probe.load for probe in probes[last + 1 :] if probe.passed}
    return probes[last].load == high and len(since) >= min(_PASSES_TO_DOUBT, high - 1 or 1)
