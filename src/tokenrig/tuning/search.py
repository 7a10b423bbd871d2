"""What to run next, from what was measured and the time that is left. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from tokenrig.tuning.candidates import Space, is_coarse, neighbours
from tokenrig.tuning.findings import Candidate, Row
from tokenrig.tuning.ranking import by_merit, meets, ratios, speed, strain

MOST_FINALISTS = 4
_USUAL_ROUNDS, _MOST_ROUNDS = 3, 7
# Shares of the budget: the most that is kept for the final; when the other settings get their
# turn, even if engines and weights are left; and the most that one candidate's screening may take.
_FINAL, _FAMILIES, _ONE = 0.4, 0.3, 0.5
# One trial can't rule out a candidate with this share of the leader's speed, or this near an SLO.
_IN_REACH, _NEAR_MISS = 0.75, 1.25
_MAY_TIE = 0.85
# Other weights are not expected to close a wider gap than this.
_HOPELESS = 0.5
_UNKNOWN_START_S = 12
# Starting a sender, and reading the figures back.
_AROUND_A_TRIAL_S = 1


class Clock(NamedTuple):
    elapsed_s: float
    budget_s: float
    # The candidates whose servers are still running.
    warm: Collection[Candidate] = ()


class Turn(NamedTuple):
    round: int
    candidates: tuple[Candidate, ...]
    # By when it must be over, from the start of the search.
    deadline_s: float


def next_turn(space: Space, rows: Sequence[Row], clock: Clock) -> Turn | None:
    if clock.elapsed_s >= clock.budget_s:
        return None
    in_final = any(trial.round for row in rows for trial in row.trials)
    return (None if in_final else _screening(space, rows, clock)) or _final(rows, clock)


def untried(space: Space, rows: Sequence[Row], *, families_first: bool = True) -> list[Candidate]:
    order = by_merit(rows)
    families = [c for c in space.others if not _is_hopeless(c, rows)]
    families.sort(key=lambda c: not order or c.engine != order[0].candidate.engine or is_coarse(c))
    varied = [
        r for r in order if space.varies_present or r.candidate.engine != space.present.engine
    ]
    around = [c for centre in _centres(varied) for c in _around(space, centre, rows)]
    later = families + around if families_first else around + families
    known = {row.candidate for row in rows}
    wanted = (space.present, *space.likely, *later, *space.others)
    return [candidate for candidate in dict.fromkeys(wanted) if candidate not in known]


def finalists(rows: Sequence[Row]) -> list[Row]:
    order = by_merit(rows)
    if not order:
        return []
    leader = order[0]
    near = [row for row in order if meets(row) or strain(row) < _NEAR_MISS]
    if not meets(leader):
        return near[:MOST_FINALISTS]
    others = sorted((row for row in near if row is not leader), key=speed, reverse=True)
    close = [row for row in others if speed(row) >= _IN_REACH * speed(leader)]
    # The present configuration can keep its place only by being there.
    close.sort(key=lambda row: not (row.present and speed(row) >= _MAY_TIE * speed(leader)))
    return [leader, *(close or others[:1])][:MOST_FINALISTS]


def _screening(space: Space, rows: Sequence[Row], clock: Clock) -> Turn | None:
    early = clock.elapsed_s < _FAMILIES * clock.budget_s
    longest = min(clock.budget_s, clock.elapsed_s + _ONE * clock.budget_s)
    order = by_merit(rows)
    for candidate in untried(space, rows, families_first=early):
        if not order or candidate in (space.present, *space.likely):
            return Turn(0, (candidate,), longest)
        rounds = sum(_trial_cost(row, clock) for row in finalists(rows) or order[:1])
        rounds = max(rounds, 2 * _trial_cost(order[0], clock))
        end = clock.budget_s - min(_FINAL * clock.budget_s, (_USUAL_ROUNDS + 0.5) * rounds)
        if clock.elapsed_s + _screening_cost(candidate, order) <= end:
            return Turn(0, (candidate,), min(longest, end))
    return None


def _final(rows: Sequence[Row], clock: Clock) -> Turn | None:
    left = clock.budget_s - clock.elapsed_s
    done = max((trial.round for row in rows for trial in row.trials), default=0)
    if done:
        field = [row for row in by_merit(rows) if row.trials[-1].round == done]
        if done >= _MOST_ROUNDS or (done >= _USUAL_ROUNDS and _is_settled(field)):
            return None
    else:
        field = finalists(rows)
        while len(field) > 2 and _USUAL_ROUNDS * sum(_trial_cost(r, clock) for r in field) > left:
            field.pop()
    if not field or sum(_trial_cost(row, clock) for row in field) > left:
        return None
    # Back and forth, so that a steady drift favours nobody.
    field.sort(key=rows.index, reverse=not done % 2)
    return Turn(done + 1, tuple(row.candidate for row in field), clock.budget_s)


def _is_settled(field: Sequence[Row]) -> bool:
    steady = all(len({trial.met for trial in row.trials if trial.round}) == 1 for row in field)
    return steady and all(max(ratios(row, field[0])) < 1 for row in field[1:] if meets(row))


def _centres(order: Sequence[Row]) -> list[Candidate]:
    """The leader, and the best of another engine or other weights if that is in reach."""
    others = (row for row in order if row.candidate.family != order[0].candidate.family)
    in_reach = [row for row in others if speed(row) >= _IN_REACH * speed(order[0])]
    return [row.candidate for row in (*order[:1], *in_reach[:1])]


def _around(space: Space, centre: Candidate, rows: Sequence[Row]) -> Iterator[Candidate]:
    """A value is tried once in a family, or noise would lead the search in circles."""
    kin = [row.candidate for row in rows if row.candidate.family == centre.family]
    for knob, candidate in neighbours(space, centre):
        if all(getattr(other, knob) != getattr(candidate, knob) for other in kin):
            yield candidate


def _is_hopeless(candidate: Candidate, rows: Sequence[Row]) -> bool:
    """Whether its engine has been tried, and was far behind or did not run."""
    order = by_merit(rows)
    kin = [r for r in rows if r.candidate.engine == candidate.engine and r.state != "low_quality"]
    if not order or not kin:
        return False
    return all(not row.trials or speed(row) < _HOPELESS * speed(order[0]) for row in kin)


def _screening_cost(candidate: Candidate, order: Sequence[Row]) -> float:
    kin = [row for row in order if row.candidate.engine == candidate.engine]
    cost_s = min((row.start_s or 0 for row in kin), default=_UNKNOWN_START_S)
    if all(row.candidate.numerics != candidate.numerics for row in kin):
        cost_s += max((row.agreement_s for row in kin), default=0)
    return cost_s + order[0].trials[0].duration_s + _AROUND_A_TRIAL_S


def _trial_cost(row: Row, clock: Clock) -> float:
    start_s = 0 if row.candidate in clock.warm else row.start_s or 0
    return start_s + median(trial.duration_s for trial in row.trials) + _AROUND_A_TRIAL_S
