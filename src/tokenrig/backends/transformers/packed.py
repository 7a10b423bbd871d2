"""The backend that batches: every sequence's tokens go through the model in one row."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tokenrig.backends.backend import GPU_COST, CacheFull, Cost, Logits, Slice
from tokenrig.backends.sizing import Sizes
from tokenrig.backends.transformers import attention, device
from tokenrig.backends.transformers.network import Network, running

# The most KV cells to gather at once. On a CPU they should fit its cache, and a GPU does best with
# few calls.
_MOST_CELLS = {"cpu": 2048, "gpu": 32768}
# Measured in float32 with AVX2.
_CPU_COST = Cost(24, 13)


class KVCells:
    """Which cells of the KV cache hold each sequence's tokens."""

    def __init__(self, max_seqs: int, context: int, capacity: int) -> None:
        # By sequence and position.
        self.table = np.zeros((max_seqs, context), dtype=np.int32)
        self._lengths = [0] * max_seqs
        # How many sequences hold each cell.
        self._holders = np.zeros(capacity, dtype=np.int16)

    def vacant(self) -> NDArray[np.intp]:
        """Returns the free cells, lowest first.

        That way memory is touched only as it is needed, and a lone sequence's cells are adjacent.
        """
        return np.flatnonzero(self._holders == 0)

    def append(self, seq_id: int, cells: NDArray[np.integer]) -> None:
        start = self._lengths[seq_id]
        self.table[seq_id, start : start + len(cells)] = cells
        self._holders[cells] += 1
        self._lengths[seq_id] += len(cells)

    def truncate(self, seq_id: int, length: int) -> None:
        self._holders[self.table[seq_id, length : self._lengths[seq_id]]] -= 1
        self._lengths[seq_id] = length


class PackedBackend:
    """The model's attention must have been set to `attention.IMPLEMENTATION`."""

    # Layers with a sliding window keep every token too.
    rewinds = True
    mixes = True

    def __init__(self, network: Network, sizes: Sizes) -> None:
        self._network = network
        self.vocabulary_size = network.vocabulary_size
        self.context, self.capacity, self.max_seqs = sizes
        self._cells = KVCells(self.max_seqs, self.context, self.capacity)
        self._most_cells = _MOST_CELLS["gpu" if network.on_gpu else "cpu"]
        self.cost = GPU_COST if network.on_gpu else _CPU_COST
        self.pool = attention.Pool(self.capacity)

    def forward(self, batch: Sequence[Slice]) -> list[Logits]:
        row, vacant = attention.in_row_order(batch), self._cells.vacant()
        if len(vacant) < sum(len(piece.tokens) for piece in row):
            raise CacheFull
        tokens: list[int] = []
        positions: list[int] = []
        last: dict[int, int] = {}
        for seq_id, start, more, *_ in row:
            self._cells.append(seq_id, vacant[len(tokens) : len(tokens) + len(more)])
            tokens += more
            positions += range(start, start + len(more))
            last[seq_id] = len(tokens) - 1
        wanted = [
            last[piece.seq_id] - back
            for piece in batch
            if piece.wants_logits
            for back in range(piece.earlier, -1, -1)
        ]
        groups = attention.group(row, self._most_cells)
        with running():
            numbers = np.array([tokens, positions, vacant[: len(tokens)]], dtype=np.int64)
            ids, places, cells = torch.from_numpy(numbers).to(self._network.device)
            mark = attention.current.set(
                attention.Pass(self.pool, self._cells.table, groups, cells)
            )
            try:
                return list(self._network.row_logits(ids, places, wanted))
            finally:
                attention.current.reset(mark)

    def shortest(self, seq_id: int, length: int) -> int:
        return 0

    def copy(self, source: int, target: int, length: int) -> None:
        self._cells.append(target, self._cells.table[source, :length])

    def truncate(self, seq_id: int, length: int) -> None:
        self._cells.truncate(seq_id, length)

    def wipe(self) -> None:
        """A sequence reads only cells that were written for it, so what is left does no harm."""

    def use_threads(self, count: int) -> None:
        device.use_threads(count)
