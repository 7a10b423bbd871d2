"""Which cells of the pool hold each lane's tokens."""

import numpy as np
from numpy.typing import NDArray


class Cells:
    def __init__(self, lanes: int, context: int, capacity: int) -> None:
        # By lane and position.
        self.table = np.zeros((lanes, context), dtype=np.int32)
        self._lengths = [0] * lanes
        # How many lanes hold each cell.
        self._holders = np.zeros(capacity, dtype=np.int16)

    def vacant(self) -> NDArray[np.intp]:
        """Lowest first, so that memory is touched only as it is needed, and a lone lane's cells
        are adjacent."""
        return np.flatnonzero(self._holders == 0)

    def append(self, lane: int, cells: NDArray[np.integer]) -> None:
        start = self._lengths[lane]
        self.table[lane, start : start + len(cells)] = cells
        self._holders[cells] += 1
        self._lengths[lane] += len(cells)

    def truncate(self, lane: int, length: int) -> None:
        self._holders[self.table[lane, length : self._lengths[lane]]] -= 1
        self._lengths[lane] = length
