"""The backend for a model that can't be batched: each lane is a cache of the model's own kind."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from tokenrig.backends.backend import Cost, Logits, Slice
from tokenrig.backends.sizing import Sizes
from tokenrig.backends.transformers import device
from tokenrig.backends.transformers.network import Carried, Network, running


@dataclass
class _Lane:
    tokens: list[int] = field(default_factory=list)
    # How many of them the cache has seen.
    cached: int = 0
    carried: Carried = field(default_factory=dict)


class SingleBackend:
    rewinds = False
    mixes = False
    cost = Cost(0, 1)

    def __init__(self, network: Network, sizes: Sizes, *, resumes: bool) -> None:
        """Unless the model `resumes` from a copy of its cache, and with several tokens at once,
        it gets each prompt whole and from the start."""
        self._network, self._resumes = network, resumes
        self.vocabulary_size = network.vocabulary_size
        self.context, self.capacity, self.lanes = sizes
        self._lanes = [_Lane() for _ in range(self.lanes)]

    def forward(self, batch: Sequence[Slice]) -> list[Logits]:
        rows: list[Logits] = []
        for piece in batch:
            lane = self._lanes[piece.lane]
            lane.tokens += piece.tokens
            if piece.wants_logits or self._resumes:
                if not self._resumes and len(lane.tokens) - lane.cached > 1:
                    # Only a prompt that is being scored comes here a second time.
                    lane.cached, lane.carried = 0, {}
                with running():
                    logits, lane.carried = self._network.next_logits(
                        lane.tokens, lane.cached, lane.carried, 1 + piece.earlier
                    )
                lane.cached = len(lane.tokens)
                rows.extend(logits[: piece.rows])
        return rows

    def carried(self, lane: int) -> Carried:
        return self._lanes[lane].carried

    def shortest(self, lane: int, length: int) -> int:
        return length if self._resumes else length + 1

    def copy(self, source: int, target: int, length: int) -> None:
        with running():
            self._lanes[target] = copy.deepcopy(self._lanes[source])

    def truncate(self, lane: int, length: int) -> None:
        assert length == 0, "only a whole lane is usable"
        self._lanes[lane] = _Lane()

    def wipe(self) -> None:
        """An emptied lane leaves nothing behind."""

    def use_threads(self, count: int) -> None:
        device.use_threads(count)


def held_bytes(cache: object) -> int:
    """Of the tensors in a cache of any shape."""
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
