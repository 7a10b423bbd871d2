"""The scheduler's decisions, as pure functions."""

from collections.abc import Iterable

from tokenrig.backends.backend import MOST_SCORED
from tokenrig.inference.kv_cache import Match
from tokenrig.inference.sequence import Sequence

# A shorter prefix costs less to compute again than to wait for, or to keep a lane for.
WORTH_SHARING = 16
# A template's last few tokens often differ once the turn has become history.
_CHECKPOINT_MARGIN = 8
# Cells to leave for each sequence's reply, so that admitting is not followed by preempting.
_HEADROOM = 16

Batch = list[tuple[Sequence, int]]


def prompt_budget(running: list[Sequence], batch_tokens: int) -> int:
    """What the decodes leave of a step's tokens. Prompts are never starved altogether."""
    return max(1, batch_tokens - sum(sequence.pending == 1 for sequence in running))


def plan(running: list[Sequence], batch_tokens: int) -> tuple[Batch, Batch]:
    """One token of every sequence that is decoding; then slices of prompts, oldest first."""
    decodes = [(sequence, 1) for sequence in running if sequence.pending == 1]
    slices: Batch = []
    if len(decodes) < len(running):
        budget, rows = prompt_budget(running, batch_tokens), MOST_SCORED
        for sequence in running:
            if sequence.pending > 1 and budget and (rows or sequence.scores is None):
                stop = min(sequence.checkpoints, default=len(sequence.tokens))
                count = min(budget, stop - sequence.computed)
                if sequence.scores is not None:
                    count -= max(0, sequence.rows(count) - rows)
                    rows -= sequence.rows(count)
                slices.append((sequence, count))
                budget -= count
    return decodes, slices


def has_budget(running: list[Sequence], batch_tokens: int) -> bool:
    """Admitting no earlier than this lets a newcomer reuse all that is computed before it."""
    unread = sum(sequence.pending for sequence in running if sequence.pending > 1)
    return unread < prompt_budget(running, batch_tokens)


def cells_wanted(newcomer: Sequence, match: Match, running: list[Sequence]) -> int:
    unread = len(newcomer.tokens) - match.length + sum(sequence.pending for sequence in running)
    replies = (sequence.output for sequence in (newcomer, *running))
    return unread + sum(min(_HEADROOM, reply.limit - reply.count) for reply in replies)


def leader(
    newcomer: Sequence, match: Match, running: Iterable[Sequence]
) -> tuple[Sequence, int] | None:
    """A running sequence that is about to compute a prefix of `newcomer`, and that length."""
    for sequence in running:
        if sequence.pending > 1:
            common = _common_length(newcomer.tokens[:-1], sequence.tokens)
            worth = 1 if sequence.job is newcomer.job else WORTH_SHARING
            if common > sequence.computed and common - match.length >= worth:
                return sequence, common
    return None


def checkpoints(sequence: Sequence, match: Match, next_in_line: Iterable[Sequence]) -> set[int]:
    """Near the prompt's end, for the next turn; and where it parts from what others sent."""
    wanted = {len(sequence.tokens) - _CHECKPOINT_MARGIN}
    forks = (_common_length(other.tokens[:-1], sequence.tokens) for other in next_in_line)
    for fork in sorted({match.common, *forks}):
        if fork - match.length >= WORTH_SHARING and not is_covered(wanted, fork):
            wanted.add(fork)
    return {length for length in wanted if length > match.length}


def is_covered(checkpoints: set[int], length: int) -> bool:
    return any(0 <= length - checkpoint < WORTH_SHARING for checkpoint in checkpoints)


def _common_length(first: list[int], second: list[int]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
