"""Ranks candidates, and decides whether a difference is more than noise. No I/O."""

from collections.abc import Sequence
from statistics import median

from tokenrig.tuning.document import BITS, RankedRow, Row, Trial

# A median speed ratio of at least this is always a tie.
_TOO_SMALL = 0.97
# A ratio of at least this is a tie too, unless the candidate lost steadily: in at least
# `_STEADY_ROUNDS` rounds, and in three quarters of all.
_WITHIN_NOISE = 0.9
_STEADY_ROUNDS = 3


def deciding_trials(row: Row) -> list[Trial]:
    """Returns the trials that count: those of the final, or else the screening trial.

    Finalists were chosen for their screening result, so luck there must not count twice.
    """
    return [trial for trial in row.trials if trial.round] or list(row.trials)


def speed(row: Row) -> float:
    return median(trial.output_tokens_per_s for trial in deciding_trials(row))


def meets(row: Row) -> bool:
    trials = deciding_trials(row)
    return 2 * sum(trial.met for trial in trials) > len(trials)


def slo_ratio(row: Row) -> float:
    return median(trial.strain for trial in deciding_trials(row))


def ratios(row: Row, other: Row) -> list[float]:
    """Returns `row`'s speed relative to `other`'s, in each round that both ran.

    The machine's speed drifts, and two trials of one round share most of the drift.
    """
    theirs = {trial.round: trial.output_tokens_per_s for trial in other.trials}
    paired = {
        trial.round: trial.output_tokens_per_s / theirs[trial.round]
        for trial in row.trials
        if trial.round in theirs
    }
    return [ratio for number, ratio in paired.items() if number] or list(paired.values())


def is_tie(row: Row, fastest: Row) -> bool:
    found = ratios(row, fastest)
    lost = sum(ratio < 1 for ratio in found)
    steady = lost >= max(_STEADY_ROUNDS, 0.75 * len(found))
    return median(found) >= (_TOO_SMALL if steady else _WITHIN_NOISE)


def best_first(rows: Sequence[Row]) -> list[Row]:
    """Orders those that meet the SLOs by speed, and then the others by how narrowly they miss."""
    measured = [row for row in rows if row.state == "measured"]
    meeting = list(filter(meets, measured))
    finalists = [row for row in meeting if _is_finalist(row)]

    def score(row: Row) -> tuple[bool, float]:
        if row not in finalists:
            return False, speed(row)
        # Compare with every finalist, so that one rival's bad round does not decide.
        product = 1.0
        for other in finalists:
            product *= median(ratios(row, other))
        return True, product

    missing = [row for row in measured if not meets(row)]
    return sorted(meeting, key=score, reverse=True) + sorted(missing, key=slo_ratio)


def rank(rows: Sequence[Row]) -> list[RankedRow]:
    """The first place is the winner, if it meets the SLOs."""
    order = best_first(rows)
    if not order:
        return []
    fastest = order[0]
    tied = [
        row
        for row in order
        if meets(row) and _is_finalist(row) == _is_finalist(fastest) and is_tie(row, fastest)
    ]
    first = max(tied, key=lambda row: _preference(row, rows), default=fastest)
    return [
        RankedRow(
            rows.index(row),
            speed(row),
            meets(row),
            median(ratios(row, first)),
            len(tied) > 1 and row in tied,
        )
        for row in (first, *(row for row in order if row is not first))
    ]


def _is_finalist(row: Row) -> bool:
    return any(trial.round for trial in row.trials)


def _preference(row: Row, rows: Sequence[Row]) -> tuple[bool, int, int, float, int]:
    """Breaks a tie: the present settings win, then the higher quality, then the earlier tried.

    Candidates that were tried earlier are nearer to the defaults.
    """
    weights, cache = (BITS.get(kind, 16) for kind in row.candidate.numerics[1:])
    return row.present, min(weights, 16), min(cache, 16), row.agreement or 0, -rows.index(row)


def median_metric(row: Row, figure: str) -> float | None:
    values = [
        value for trial in deciding_trials(row) if (value := getattr(trial, figure)) is not None
    ]
    return float(median(values)) if values else None
