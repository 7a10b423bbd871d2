"""Which pages of the KV cache each sequence has. Shared pages are copied when one is written to."""

import heapq

import numpy as np
from numpy.typing import NDArray

from tokenrig.backends.native.abi import PAGE

# Each sequence may end in a page that is not full, and may have one that repeats the part of a
# shared page before the place where it went its own way.
SPARE_PAGES = 2


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def pool_pages(capacity: int, sequences: int) -> int:
    """Enough pages for `capacity` tokens, a shared token counting once."""
    return pages_for(capacity) + SPARE_PAGES * sequences


class PageTable:
    def __init__(self, table: NDArray[np.int32], pages: int) -> None:
        """`table` is what the kernels read: a row of page numbers for each sequence."""
        self._table = table
        self._pages: list[list[int]] = [[] for _ in table]
        self.lengths = [0] * len(table)
        self._references = [0] * pages
        # Lowest first, so that memory which was never needed is never touched.
        self._free = list(range(pages))

    def first_page(self, seq_id: int) -> int:
        return self._pages[seq_id][0]

    def extend(self, seq_id: int, count: int, copies: list[int]) -> None:
        """Makes room for more tokens. `copies` gets a page to copy, and where to."""
        pages, length = self._pages[seq_id], self.lengths[seq_id]
        if length % PAGE and self._references[pages[-1]] > 1:
            shared = pages.pop()
            self._references[shared] -= 1
            copies += shared, self._append(seq_id)
        while len(pages) * PAGE < length + count:
            self._append(seq_id)
        self.lengths[seq_id] += count

    def share(self, source: int, target: int, length: int) -> None:
        assert not self._pages[target]
        assert length <= self.lengths[source]
        pages = self._pages[target] = self._pages[source][: pages_for(length)]
        for page in pages:
            self._references[page] += 1
        self._table[target, : len(pages)] = pages
        self.lengths[target] = length

    def truncate(self, seq_id: int, length: int) -> None:
        assert length <= self.lengths[seq_id]
        pages, kept = self._pages[seq_id], pages_for(length)
        for page in pages[kept:]:
            self._references[page] -= 1
            if not self._references[page]:
                heapq.heappush(self._free, page)
        del pages[kept:]
        self.lengths[seq_id] = length

    def _append(self, seq_id: int) -> int:
        page, pages = heapq.heappop(self._free), self._pages[seq_id]
        self._references[page] = 1
        self._table[seq_id, len(pages)] = page
        pages.append(page)
        return page
