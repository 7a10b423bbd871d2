"""The backend for a model that can't be batched. Each sequence has a cache of its own."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from tokenrig.backends.backend import Cost, Logits, Slice
from tokenrig.backends.sizing import Sizes
from tokenrig.backends.transformers import device
from tokenrig.backends.transformers.network import Carried, Network, running


@dataclass
class _SequenceState:
    tokens: list[int] = field(default_factory=list)
    # How many of them the cache has seen.
    cached: int = 0
    carried: Carried = field(default_factory=dict)


class SingleBackend:
    rewinds = False
    mixes = False
    cost = Cost(0, 1)

    def __init__(self, network: Network, sizes: Sizes, *, resumes: bool) -> None:
        """`resumes` says that the model can add several tokens at once to a copy of its cache.

        A model that can't gets each prompt whole, from the start.
        """
        self._network, self._resumes = network, resumes
        self.vocabulary_size = network.vocabulary_size
        self.context, self.capacity, self.max_seqs = sizes
        self._sequences = [_SequenceState() for _ in range(self.max_seqs)]

    def forward(self, batch: Sequence[Slice]) -> list[Logits]:
        rows: list[Logits] = []
        for piece in batch:
            state = self._sequences[piece.seq_id]
            state.tokens += piece.tokens
            if piece.wants_logits or self._resumes:
                if not self._resumes and len(state.tokens) - state.cached > 1:
                    # Only a prompt that is being scored comes here a second time.
                    state.cached, state.carried = 0, {}
                with running():
                    logits, state.carried = self._network.next_logits(
                        state.tokens, state.cached, state.carried, 1 + piece.earlier
                    )
                state.cached = len(state.tokens)
                rows.extend(logits[: piece.rows])
        return rows

    def carried(self, seq_id: int) -> Carried:
        return self._sequences[seq_id].carried

    def shortest(self, seq_id: int, length: int) -> int:
        return length if self._resumes else length + 1

    def copy(self, source: int, target: int, length: int) -> None:
        with running():
            self._sequences[target] = copy.deepcopy(self._sequences[source])

    def truncate(self, seq_id: int, length: int) -> None:
        assert length == 0, "only a whole sequence is usable"
        self._sequences[seq_id] = _SequenceState()

    def wipe(self) -> None:
        """An emptied sequence leaves nothing behind."""

    def use_threads(self, count: int) -> None:
        device.use_threads(count)


def held_bytes(cache: object) -> int:
    """Returns the size of the tensors in a cache of any shape."""
    total, seen, unvisited = 0, set(), [cache]
    while unvisited:
        item = unvisited.pop()
        if id(item) in seen or isinstance(item, torch.nn.Module | type):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            total += item.nbytes
        elif isinstance(item, list | tuple):
            unvisited += item
        else:
            unvisited += (
                item if isinstance(item, dict) else getattr(item, "__dict__", {})
            ).values()
    return total
