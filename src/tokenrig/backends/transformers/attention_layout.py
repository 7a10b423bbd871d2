"""How the tokens of a batch are laid out in one row, and which of them attend together."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenrig.backends.backend import Slice

# A longer slice attends in parts: scores take memory for every pair of tokens.
_MOST_QUERIES = 256
# Padding that costs less than another call does.
_FREE_PADDING = 96


class Group(NamedTuple):
    """Adjacent tokens of the row: one each of several lanes, or several of one lane."""

    lanes: list[int]
    # For each lane, its length up to and including these tokens.
    ends: list[int]
    tokens_each: int


def in_row_order(batch: Sequence[Slice]) -> list[Slice]:
    """Decodes first, shortest first, so that neighbours need little padding."""
    return sorted(batch, key=lambda piece: (len(piece.tokens) > 1, piece.start))


def group(row: Sequence[Slice], most_cells: int) -> list[Group]:
    """`most_cells` bounds what a group of several lanes gathers, padding included."""
    groups: list[Group] = []
    for lane, start, tokens, *_ in row:
        end = start + len(tokens)
        if len(tokens) == 1 and groups and _has_room(groups[-1], end, most_cells):
            groups[-1].lanes.append(lane)
            groups[-1].ends.append(end)
            continue
        for first in range(start, end, _MOST_QUERIES):
            count = min(_MOST_QUERIES, end - first)
            groups.append(Group([lane], [first + count], count))
    return groups


def _has_room(decodes: Group, end: int, most_cells: int) -> bool:
    near = end <= decodes.ends[0] * 5 // 4 + _FREE_PADDING
    return near and end * (len(decodes.lanes) + 1) <= most_cells
