"""The memory that a worker may take. It asks before it takes any, so that room can be made."""

from collections.abc import Callable

import psutil

from tokenrig.config.machine import available_memory

# Scratch space for a forward pass, and the tokenizer.
_MARGIN = 32 * 2**20


class Budget:
    def __init__(
        self, limit: int | None = None, ask: Callable[[int, bool], None] | None = None
    ) -> None:
        self._limit = limit
        self._ask = ask
        self._free: int | None = None
        self.count_own()

    def count_own(self) -> None:
        """Again after a large import, and before any weights are read."""
        self._own: int = psutil.Process().memory_info().rss + _MARGIN

    def spare(self, weight_bytes: int) -> int:
        """What the weights leave for a cache, whether or not they have been read by now."""
        free = available_memory() if self._free is None else self._free
        return self.within_limit(free - weight_bytes, weight_bytes)

    def within_limit(self, spare: int, weight_bytes: int) -> int:
        """As much of `spare` as memory_limit allows. It counts a GPU's memory like the host's."""
        return spare if self._limit is None else min(spare, self._limit - self._own - weight_bytes)

    def claim(self, size: float, *, on_gpu: bool) -> None:
        """`size` is that of the weights and the cache together. A refusal ends the worker.

        The first claim comes before any weights are read.
        """
        if self._ask is not None:
            self._ask(int(size) + self._own, on_gpu)
        if self._free is None:
            self._free = available_memory()
