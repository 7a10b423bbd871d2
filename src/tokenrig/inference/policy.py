"""The scheduler's decisions, as pure functions."""

from collections.abc import Iterable

from tokenrig.backends.backend import MAX_PROMPT_LOGITS
from tokenrig.inference.kv_cache import Match
from tokenrig.inference.sequence import Sequence

# A shorter prefix is cheaper to recompute than to wait for, or to spend a `seq_id` on.
WORTH_SHARING = 16
# A checkpoint lies this far before a prompt's end, because a chat template often renders the last
# few tokens differently in the next turn.
_CHECKPOINT_MARGIN = 8
# KV cells to reserve for each reply, so that an admission doesn't lead straight to a preemption.
_HEADROOM = 16

Batch = list[tuple[Sequence, int]]


def prompt_budget(running: list[Sequence], batch_tokens: int) -> int:
    """Returns the step's token budget for prefill. It is at least 1, so prompts never starve."""
    return max(1, batch_tokens - sum(sequence.pending == 1 for sequence in running))


def plan(running: list[Sequence], batch_tokens: int) -> tuple[Batch, Batch]:
    """Returns the decodes, of one token each, and the prefill chunks, oldest first."""
    decodes = [(sequence, 1) for sequence in running if sequence.pending == 1]
    slices: Batch = []
    if len(decodes) < len(running):
        budget, rows = prompt_budget(running, batch_tokens), MAX_PROMPT_LOGITS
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
    """Whether the next step has room for another prompt.

    A sequence is not admitted any earlier, so that it can reuse all that is computed before it.
    """
    unread = sum(sequence.pending for sequence in running if sequence.pending > 1)
    return unread < prompt_budget(running, batch_tokens)


def cells_wanted(candidate: Sequence, match: Match, running: list[Sequence]) -> int:
    unread = len(candidate.tokens) - match.length + sum(sequence.pending for sequence in running)
    replies = (sequence.output for sequence in (candidate, *running))
    return unread + sum(min(_HEADROOM, reply.limit - reply.count) for reply in replies)


def leader(
    candidate: Sequence, match: Match, running: Iterable[Sequence]
) -> tuple[Sequence, int] | None:
    """Finds a running sequence that is about to compute a prefix of `candidate`, and its length."""
    for sequence in running:
        if sequence.pending > 1:
            common = _common_length(candidate.tokens[:-1], sequence.tokens)
            worth = 1 if sequence.group is candidate.group else WORTH_SHARING
            if common > sequence.computed and common - match.length >= worth:
                return sequence, common
    return None


def checkpoints(sequence: Sequence, match: Match, next_waiting: Iterable[Sequence]) -> set[int]:
    """Returns the lengths at which to save a cache that can't be rewound.

    One is near the prompt's end, for the next turn. The others are where the prompt diverges from
    cached or waiting prompts.
    """
    wanted = {len(sequence.tokens) - _CHECKPOINT_MARGIN}
    forks = (_common_length(other.tokens[:-1], sequence.tokens) for other in next_waiting)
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
