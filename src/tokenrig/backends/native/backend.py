"""The native engine as the scheduler's backend."""

import heapq
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenrig.backends.backend import (
    MOST_RANKED,
    Cost,
    Logits,
    Slice,
    SummarizedLogits,
    Summary,
    SummaryRequest,
)
from tokenrig.backends.native import abi, packing
from tokenrig.backends.native.abi import PAGE, Bytes, Kernels
from tokenrig.backends.native.graph import Graph
from tokenrig.backends.native.program import Limits, Program, working_bytes
from tokenrig.core.errors import Unavailable

# Each sequence may waste two pages: its last may not be full, and one may be a copy of the shared
# page in which it diverged.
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


def map_weights(path: Path, layout: packing.Layout) -> Bytes:
    """Mapped, so that replicas share the memory and the system can take it back."""
    with path.open("rb") as file:
        if file.seek(0, 2) != layout.size:
            raise Unavailable(
                f"{path} is cut short or damaged. Load the model again, which remakes it."
            )
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    abi.ask_for_huge_pages(memory)
    weights = np.frombuffer(memory, np.uint8)
    # Read now: in the first step, a slow disk would look like a worker that hangs.
    weights[:: mmap.PAGESIZE].max()
    return weights


def memory_needed(graph: Graph, limits: Limits, *, capacity: int, max_seqs: int) -> int:
    """The most that a backend takes besides its weights."""
    return _cache_bytes(graph, pool_pages(capacity, max_seqs)) + working_bytes(graph, limits)


def _cache_bytes(graph: Graph, pages: int) -> int:
    return 2 * pages * abi.PAGE * graph.cache_values


class NativeBackend:
    rewinds = mixes = True
    # Between what Q8_0 and Q4_K weights measured with AVX-512.
    cost = Cost(6, 7)

    def __init__(
        self,
        graph: Graph,
        kernels: Kernels,
        weights: Bytes,
        layout: packing.Layout,
        limits: Limits,
        *,
        capacity: int,
        max_seqs: int,
    ) -> None:
        self.vocabulary_size, self.context = graph.vocabulary_size, limits.context
        self.model_context = graph.context
        self.capacity, self.max_seqs = capacity, max_seqs
        self._kernels, self._limits = kernels, limits
        self._program = Program(graph, kernels, weights, layout, limits)

        def integers(count: int) -> NDArray[np.int32]:
            return kernels.allocate(4 * count).view(np.int32)

        pages, width = pool_pages(capacity, max_seqs), pages_for(limits.context)
        self._cache = kernels.allocate(_cache_bytes(graph, pages))
        table = integers(max_seqs * width).reshape(max_seqs, width)
        self._page_table = PageTable(table, pages)
        self._tokens, self._copies = integers(3 * limits.tokens), integers(2 * max_seqs)
        self._logits: list[SummarizedLogits] = [
            row.view(SummarizedLogits) for row in self._program.logits
        ]
        step = self._step = self._program.new(abi.Step)
        step.tokens, step.copies = self._tokens.ctypes.data, self._copies.ctypes.data
        page_halves = abi.PAGE * graph.cache_values
        step.cache = abi.KvCache(self._cache.ctypes.data, page_halves, table.ctypes.data, width)
        kernels.use_threads(limits.threads)

    def forward(self, batch: Sequence[Slice]) -> list[Logits]:
        self._check(batch)
        table, step = self._page_table, self._step
        copies: list[int] = []
        for piece in batch:
            table.extend(piece.seq_id, len(piece.tokens), copies)
        # Attention reads a shared prefix once for the tokens that lie side by side.
        ordered = sorted(batch, key=lambda piece: table.first_page(piece.seq_id))
        # Each token's id, position and sequence. Those that want logits come first.
        wanting: list[int] = []
        others: list[int] = []
        rows = {}
        for piece in ordered:
            seq_id, cut, first = piece.seq_id, len(piece.tokens) - piece.rows, len(wanting) // 3
            for index, token in enumerate(piece.tokens):
                (others if index < cut else wanting).extend((token, piece.start + index, seq_id))
            rows[seq_id] = range(first, len(wanting) // 3)
            for row in rows[seq_id]:
                self._ask_for_summary(row, piece.summary)
        step.output_count = len(wanting) // 3
        wanting += others
        step.token_count, step.longest = len(wanting) // 3, max(wanting[1::3]) + 1
        self._tokens[: len(wanting)] = wanting
        step.copy_count = len(copies) // 2
        self._copies[: len(copies)] = copies
        self._program.run(step)
        return [self._result(row, piece.summary) for piece in batch for row in rows[piece.seq_id]]

    def shortest(self, seq_id: int, length: int) -> int:
        return 0

    def copy(self, source: int, target: int, length: int) -> None:
        self._page_table.share(source, target, length)

    def truncate(self, seq_id: int, length: int) -> None:
        self._page_table.truncate(seq_id, length)

    def wipe(self) -> None:
        """Nothing to erase: no result depends on what lies past a sequence's own tokens."""

    def use_threads(self, count: int) -> None:
        self._kernels.use_threads(min(count, self._limits.threads))

    def _ask_for_summary(self, row: int, request: SummaryRequest | None) -> None:
        summary = self._program.summaries[row]
        if request is None:
            summary.ranked_count = 0
            return
        summary.ranked_count = max(1, min(request.ranked, MOST_RANKED, self.vocabulary_size))
        summary.inverse_temperature = request.temperature and 1 / request.temperature
        summary.wants_normalizer = request.normalizer

    def _result(self, row: int, request: SummaryRequest | None) -> Logits:
        logits, made = self._logits[row], self._program.summaries[row]
        logits.summary = request and Summary(
            made.ranked[: made.ranked_count],
            made.peak,
            self._program.masses[row] if request.temperature else None,
            made.normalizer if request.normalizer else None,
        )
        return logits

    def _check(self, batch: Sequence[Slice]) -> None:
        """Refuses a batch that would make the kernels write out of bounds. The scheduler sends
        none.
        """
        limits, lengths = self._limits, self._page_table.lengths
        fits = (
            0 < len({piece.seq_id for piece in batch}) == len(batch)
            and sum(len(piece.tokens) for piece in batch) <= limits.tokens
            and sum(piece.rows for piece in batch) <= limits.outputs
            and all(
                0 <= seq_id < self.max_seqs
                and start == lengths[seq_id]
                and 0 <= earlier < len(tokens) <= self.context - start
                and 0 <= min(tokens) <= max(tokens) < self.vocabulary_size
                for seq_id, start, tokens, _, earlier, _ in batch
            )
        )
        if not fits:
            raise ValueError("The batch doesn't fit this backend's sizes or sequences.")
