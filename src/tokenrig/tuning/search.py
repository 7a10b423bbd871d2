"""What to run next, from what was measured and the time that is left. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from tokenrig.tuning.candidates import SearchSpace, is_low_precision, neighbours
from tokenrig.tuning.document import Candidate, Row
from tokenrig.tuning.ranking import best_first, meets, ratios, slo_ratio, speed

MOST_FINALISTS = 4
_USUAL_ROUNDS, _MOST_ROUNDS = 3, 7
# Fractions of the budget: the most that is reserved for the final; the point from which other
# settings are tried before the remaining engines and weights; and the most for one screening.
_FINAL, _FAMILIES, _ONE = 0.4, 0.3, 0.5
# One trial can't rule out a candidate with this fraction of the leader's speed, or one that exceeds
# an SLO's bound by less than this factor.
_IN_REACH, _NEAR_MISS = 0.75, 1.25
_MAY_TIE = 0.85
# If an engine has less than this fraction of the leader's speed, its other weights are tried last.
_HOPELESS = 0.5
_UNKNOWN_START_S = 12
# A trial's overhead: starting a sender, and reading the metrics back.
_AROUND_A_TRIAL_S = 1


class Clock(NamedTuple):
    elapsed_s: float
    budget_s: float
    # The candidates whose servers are still running.
    warm: Collection[Candidate] = ()


class Step(NamedTuple):
    round: int
    candidates: tuple[Candidate, ...]
    # When it must be over, in seconds from the start of the search.
    deadline_s: float


def next_step(space: SearchSpace, rows: Sequence[Row], clock: Clock) -> Step | None:
    if clock.elapsed_s >= clock.budget_s:
        return None
    in_final = any(trial.round for row in rows for trial in row.trials)
    return (None if in_final else _screening(space, rows, clock)) or _final(rows, clock)


def untried(
    space: SearchSpace, rows: Sequence[Row], *, families_first: bool = True
) -> list[Candidate]:
    order = best_first(rows)
    families = [c for c in space.others if not _is_hopeless(c, rows)]
    families.sort(
        key=lambda c: not order or c.engine != order[0].candidate.engine or is_low_precision(c)
    )
    varied = [
        r for r in order if space.varies_present or r.candidate.engine != space.present.engine
    ]
    around = [c for origin in _starting_points(varied) for c in _around(space, origin, rows)]
    later = families + around if families_first else around + families
    known = {row.candidate for row in rows}
    wanted = (space.present, *space.likely, *later, *space.others)
    return [candidate for candidate in dict.fromkeys(wanted) if candidate not in known]


def finalists(rows: Sequence[Row]) -> list[Row]:
    order = best_first(rows)
    if not order:
        return []
    leader = order[0]
    near = [row for row in order if meets(row) or slo_ratio(row) < _NEAR_MISS]
    if not meets(leader):
        return near[:MOST_FINALISTS]
    others = sorted((row for row in near if row is not leader), key=speed, reverse=True)
    close = [row for row in others if speed(row) >= _IN_REACH * speed(leader)]
    # The present configuration wins ties, but only if it is in the final.
    close.sort(key=lambda row: not (row.present and speed(row) >= _MAY_TIE * speed(leader)))
    return [leader, *(close or others[:1])][:MOST_FINALISTS]


def _screening(space: SearchSpace, rows: Sequence[Row], clock: Clock) -> Step | None:
    early = clock.elapsed_s < _FAMILIES * clock.budget_s
    longest = min(clock.budget_s, clock.elapsed_s + _ONE * clock.budget_s)
    order = best_first(rows)
    for candidate in untried(space, rows, families_first=early):
        if not order or candidate in (space.present, *space.likely):
            return Step(0, (candidate,), longest)
        rounds = sum(_trial_cost(row, clock) for row in finalists(rows) or order[:1])
        rounds = max(rounds, 2 * _trial_cost(order[0], clock))
        end = clock.budget_s - min(_FINAL * clock.budget_s, (_USUAL_ROUNDS + 0.5) * rounds)
        if clock.elapsed_s + _screening_cost(candidate, order) <= end:
            return Step(0, (candidate,), min(longest, end))
    return None


def _final(rows: Sequence[Row], clock: Clock) -> Step | None:
    left = clock.budget_s - clock.elapsed_s
    done = max((trial.round for row in rows for trial in row.trials), default=0)
    if done:
        remaining = [row for row in best_first(rows) if row.trials[-1].round == done]
        if done >= _MOST_ROUNDS or (done >= _USUAL_ROUNDS and _is_settled(remaining)):
            return None
    else:
        remaining = finalists(rows)
        while (
            len(remaining) > 2
            and _USUAL_ROUNDS * sum(_trial_cost(r, clock) for r in remaining) > left
        ):
            remaining.pop()
    if not remaining or sum(_trial_cost(row, clock) for row in remaining) > left:
        return None
    # Alternate the order, so that a steady drift in the machine's speed favours no candidate.
    remaining.sort(key=rows.index, reverse=not done % 2)
    return Step(done + 1, tuple(row.candidate for row in remaining), clock.budget_s)


def _is_settled(remaining: Sequence[Row]) -> bool:
    steady = all(len({trial.met for trial in row.trials if trial.round}) == 1 for row in remaining)
    return steady and all(max(ratios(row, remaining[0])) < 1 for row in remaining[1:] if meets(row))


def _starting_points(order: Sequence[Row]) -> list[Candidate]:
    """Returns the leader, and the best with another engine or other weights if it is close."""
    others = (row for row in order if row.candidate.family != order[0].candidate.family)
    in_reach = [row for row in others if speed(row) >= _IN_REACH * speed(order[0])]
    return [row.candidate for row in (*order[:1], *in_reach[:1])]


def _around(space: SearchSpace, origin: Candidate, rows: Sequence[Row]) -> Iterator[Candidate]:
    """Each value is tried once for an engine and its weights, or noise could cause cycles."""
    related = [row.candidate for row in rows if row.candidate.family == origin.family]
    for setting, candidate in neighbours(space, origin):
        if all(getattr(other, setting) != getattr(candidate, setting) for other in related):
            yield candidate


def _is_hopeless(candidate: Candidate, rows: Sequence[Row]) -> bool:
    """Returns whether the candidate's engine has been tried, and was far behind or did not run."""
    order = best_first(rows)
    related = [
        r for r in rows if r.candidate.engine == candidate.engine and r.state != "low_quality"
    ]
    if not order or not related:
        return False
    return all(not row.trials or speed(row) < _HOPELESS * speed(order[0]) for row in related)


def _screening_cost(candidate: Candidate, order: Sequence[Row]) -> float:
    related = [row for row in order if row.candidate.engine == candidate.engine]
    cost_s = min((row.start_s or 0 for row in related), default=_UNKNOWN_START_S)
    if all(row.candidate.numerics != candidate.numerics for row in related):
        cost_s += max((row.agreement_s for row in related), default=0)
    return cost_s + order[0].trials[0].duration_s + _AROUND_A_TRIAL_S


def _trial_cost(row: Row, clock: Clock) -> float:
    start_s = 0 if row.candidate in clock.warm else row.start_s or 0
    return start_s + median(trial.duration_s for trial in row.trials) + _AROUND_A_TRIAL_S
