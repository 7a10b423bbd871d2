"""Attention over the shared KV cache, for a row that holds tokens of many sequences.

transformers lets a caller supply two functions to a model: one makes its masks, and one attends.
Ours keep the model's rule for which tokens see which (causal, sliding, chunked) and apply it to
each sequence's own positions. All else in a layer works token by token, so it is the model's own
code.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tokenrig.backends.backend import Slice

# A longer slice attends in parts: scores take memory for every pair of tokens.
_MOST_QUERIES = 256
# Padding that costs less than another call does.
_FREE_PADDING = 96

IMPLEMENTATION = "tokenrig"
# Tensors that models pass along to attention, and that have no effect on it.
_IDLE = {"position_ids", "cache_position"}


class Group(NamedTuple):
    """Adjacent tokens of the row: one each of several sequences, or several of one sequence."""

    seq_ids: list[int]
    # For each sequence, its length up to and including these tokens.
    ends: list[int]
    tokens_each: int


def in_row_order(batch: Sequence[Slice]) -> list[Slice]:
    """Decodes first, shortest first, so that neighbours need little padding."""
    return sorted(batch, key=lambda piece: (len(piece.tokens) > 1, piece.start))


def group(row: Sequence[Slice], most_cells: int) -> list[Group]:
    """`most_cells` bounds what a group of several sequences gathers, padding included."""
    groups: list[Group] = []
    for seq_id, start, tokens, *_ in row:
        end = start + len(tokens)
        if len(tokens) == 1 and groups and _has_room(groups[-1], end, most_cells):
            groups[-1].seq_ids.append(seq_id)
            groups[-1].ends.append(end)
            continue
        for first in range(start, end, _MOST_QUERIES):
            count = min(_MOST_QUERIES, end - first)
            groups.append(Group([seq_id], [first + count], count))
    return groups


def _has_room(decodes: Group, end: int, most_cells: int) -> bool:
    near = end <= decodes.ends[0] * 5 // 4 + _FREE_PADDING
    return near and end * (len(decodes.seq_ids) + 1) <= most_cells


class Unbatchable(Exception):
    """Raised with the reason why the model has to run one request at a time."""


class Pool:
    """For each layer, a cell holds a token's key and value side by side, head by head."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.layers: list[torch.Tensor] = []

    @property
    def token_bytes(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers)

    def store(self, layer: int, cells: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        """A layer's shape is known only once the model has shown it."""
        if layer == len(self.layers):
            self.layers.append(entries.new_empty((self._capacity, *entries.shape[1:])))
        self.layers[layer][cells] = entries
        return self.layers[layer]


class _Rule(NamedTuple):
    """The masking rule, which the model passes to attention in place of a mask tensor."""

    # Whether a query sees a key, given the batch index, the head and the two positions.
    sees: Callable[..., torch.Tensor]
    # How many tokens a query sees at most, itself included.
    reach: int | None


class _View(NamedTuple):
    """What a group reads under one rule."""

    # A slice if they are adjacent, and so need no gathering.
    cells: torch.Tensor | slice
    # To add to the scores. By sequence, head, query and key.
    mask: torch.Tensor


class Pass:
    """One forward pass. What is the same for all layers is worked out for the first."""

    def __init__(
        self, pool: Pool, table: NDArray[np.int32], groups: Sequence[Group], cells: torch.Tensor
    ) -> None:
        """`cells` are those of the row's tokens, and are in `table` already."""
        self._pool, self._table, self._groups, self._cells = pool, table, groups, cells
        self._sizes = [len(group.seq_ids) * group.tokens_each for group in groups]
        self._views: dict[_Rule, list[_View]] = {}
        # Counted by calls, since some models run one layer several times.
        self._layer = 0

    def attend(
        self, query: torch.Tensor, entries: torch.Tensor, rule: _Rule, scoring: "_Scoring"
    ) -> torch.Tensor:
        """Arguments and result are by token, head and dimension."""
        stored = self._pool.store(self._layer, self._cells, entries)
        self._layer += 1
        if rule not in self._views:
            self._views[rule] = [self._view(group, rule, query) for group in self._groups]
        shared, width = entries.shape[1], query.shape[2]
        # Query heads that share a key head lie together, so keys are never repeated.
        parts = query.unflatten(1, (shared, -1)).split(self._sizes)
        results = []
        for part, (cells, mask) in zip(parts, self._views[rule], strict=True):
            seen = stored[cells] if isinstance(cells, slice) else stored.index_select(0, cells)
            seen = seen.unflatten(0, (len(mask), -1)).transpose(1, 2)
            decodes = mask.shape[2] == 1
            if not decodes:
                part = part.permute(1, 2, 0, 3)
                seen = seen.transpose(0, 1).expand(-1, part.shape[1], -1, -1)
            result = scoring.weigh(part, seen[..., :width], seen[..., width:], mask)
            results.append(result if decodes else result.permute(2, 0, 1, 3))
        return (torch.cat(results) if len(results) > 1 else results[0]).flatten(1, 2).contiguous()

    def _view(self, group: Group, rule: _Rule, like: torch.Tensor) -> _View:
        """Finds the KV cells that a group reads, and their mask.

        Sequences are aligned at their ends. A short one is padded with its own first cell, so that
        not even NaN passes from one sequence to another.
        """
        span = max(group.ends)
        if rule.reach is not None:
            span = min(span, rule.reach + group.tokens_each - 1)
        positions = np.array(group.ends)[:, None] + np.arange(-span, 0)
        cells = self._table[np.array(group.seq_ids)[:, None], positions.clip(0)].ravel()
        keys = torch.from_numpy(positions).to(like.device)[:, None, None, :]
        queries = keys[..., -group.tokens_each :].transpose(2, 3)
        first = keys.new_zeros((1, 1, 1, 1))
        visible = rule.sees(first, first, queries, keys) & (keys >= 0)
        mask = like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)
        if (np.diff(cells) == 1).all():
            return _View(slice(int(cells[0]), int(cells[-1]) + 1), mask)
        return _View(torch.from_numpy(cells).to(like.device), mask)


class _Scoring(NamedTuple):
    scale: float
    softcap: float | None
    # For each head, a score that takes its share of the attention and has no value.
    sinks: torch.Tensor | None

    def weigh(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        """Computes attention.

        The axes are sequence, key head and query head for decodes. For a prefill chunk they are key
        head, query head and token.
        """
        if self.softcap is None and self.sinks is None:
            attention = torch.nn.functional.scaled_dot_product_attention
            return attention(query, key, value, mask, scale=self.scale)
        scores = (query @ key.transpose(2, 3)).float() * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores += mask
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            heads = (*query.shape[1:3], 1) if mask.shape[2] == 1 else (*query.shape[:2], 1, 1)
            total = torch.logaddexp(total, self.sinks.float().reshape(heads))
        return scores.sub_(total).exp_().to(value.dtype) @ value


current: ContextVar[Pass] = ContextVar("current")


def _make_rule(
    *,
    mask_function: Callable[..., torch.Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: object,
) -> _Rule:
    if use_vmap:
        raise Unbatchable("it has an attention mask of its own")
    return _Rule(mask_function, local_size)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if not isinstance(attention_mask, _Rule):
        raise Unbatchable("it has an attention mask of its own")
    for name, given in others.items():
        if isinstance(given, torch.Tensor) and name not in _IDLE:
            raise Unbatchable(f"its attention takes {name}")
    scoring = _Scoring(query.shape[3] ** -0.5 if scaling is None else scaling, softcap, s_aux)
    entries = torch.cat((key[0].transpose(0, 1), value[0].transpose(0, 1)), dim=2)
    result = current.get().attend(query[0].transpose(0, 1), entries, attention_mask, scoring)
    return result[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _make_rule)
