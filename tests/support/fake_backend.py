"""A backend with no model, as strict as llama.cpp's and with the same traps.

Its logits are a hash of what a sequence really holds, so any wrong reuse changes them.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from tokenrig.backends.backend import CacheFull, Cost

VOCABULARY_SIZE = 64
KINDS = ("rewindable", "recurrent", "window")
WINDOW = 12


def absorb(state, token):
    return hashlib.md5(state + bytes([token])).digest()


def logits_of(state):
    return np.frombuffer(hashlib.sha512(state).digest(), np.uint8).astype(np.float32) / 64


def true_logits(tokens):
    state = b""
    for token in tokens:
        state = absorb(state, token)
    return logits_of(state)


@dataclass(eq=False)
class Cell:
    position: int
    # The digest of everything up to and including this cell's token.
    state: bytes
    seq_ids: set


class FakeBackend:
    vocabulary_size = VOCABULARY_SIZE
    cost = Cost(16, 17)

    def __init__(self, kind, *, capacity, max_seqs, batch_tokens, mixes=False, poison=None):
        """Once the token `poison` has been in any cell, all logits hold NaN until a wipe."""
        self.kind, self.capacity, self.max_seqs, self.mixes = kind, capacity, max_seqs, mixes
        self.rewinds = kind == "rewindable"
        self._poison, self._spoilt = poison, False
        self._largest_batch = max(batch_tokens, max_seqs + 1)
        self._sequences = [[] for _ in range(max_seqs)]
        self._rows = []
        self.used = 0
        # The sliding layers' own, smaller pool, as an ordered set.
        self._pool = {}
        self._pool_size = min(capacity, WINDOW * max_seqs + self._largest_batch)
        self.refusals = 0

    def length(self, seq_id):
        return len(self._sequences[seq_id])

    def forward(self, batch):
        count = sum(len(piece.tokens) for piece in batch)
        assert 0 < count <= self._largest_batch
        assert len({piece.seq_id for piece in batch}) == len(batch)
        assert self.used + count <= self.capacity, "the cells were counted wrongly"
        for piece in batch:
            assert piece.tokens
            assert piece.seq_id >= 0
            assert piece.start == self.length(piece.seq_id), "positions must be consecutive"
        if self.kind == "window":
            self._overwrite(len(self._pool) + count - self._pool_size)
        for row in self._rows:
            row[:] = np.nan
        self._rows = []
        self._spoilt |= any(self._poison in piece.tokens for piece in batch)
        for piece in batch:
            self._append(piece.seq_id, piece.tokens)
            for cell in self._sequences[piece.seq_id][-1 - piece.earlier :] * piece.wants_logits:
                self._rows.append(logits_of(cell.state))
                if self._spoilt:
                    self._rows[-1][3] = np.nan
        return list(self._rows)

    def shortest(self, seq_id, length):
        assert length == self.length(seq_id)
        if self.kind == "recurrent":
            return length
        lost = [cell.position for cell in self._sequences[seq_id] if self._is_lost(cell)]
        return min(length, lost[-1] + 1 + WINDOW) if lost else 0

    def copy(self, source, target, length):
        assert not self._sequences[target]
        assert 0 < length <= self.length(source)
        assert self.kind != "recurrent" or length == self.length(source), "a state has no prefix"
        self._sequences[target] = self._sequences[source][:length]
        for cell in self._sequences[target]:
            cell.seq_ids.add(target)

    def truncate(self, seq_id, length):
        assert 0 <= length < self.length(seq_id)
        assert self.kind != "recurrent" or length == 0, "a state can't be rewound"
        for cell in self._sequences[seq_id][length:]:
            cell.seq_ids.remove(seq_id)
            if not cell.seq_ids:
                self.used -= 1
                self._pool.pop(cell, None)
        del self._sequences[seq_id][length:]

    def wipe(self):
        assert self.used == 0
        self._spoilt = False

    def _append(self, seq_id, tokens):
        cells = self._sequences[seq_id]
        state = cells[-1].state if cells else b""
        # As in llama.cpp, a hole in the window is no error. The result is just wrong.
        if any(map(self._is_lost, cells[1 - WINDOW :])):
            state += b"hole"
        for token in tokens:
            state = absorb(state, token)
            cells.append(Cell(len(cells), state, {seq_id}))
            if self.kind == "window":
                self._pool[cells[-1]] = None
        self.used += len(tokens)

    def _is_lost(self, cell):
        return self.kind == "window" and cell not in self._pool

    def _overwrite(self, count):
        """A cell can be taken only if one sequence holds it, and it has left that one's window."""
        if count <= 0:
            return
        stale = [
            cell
            for cell in self._pool
            if len(cell.seq_ids) == 1 and self.length(min(cell.seq_ids)) - cell.position >= WINDOW
        ]
        if len(stale) < count:
            self.refusals += 1
            raise CacheFull
        for cell in stale[:count]:
            del self._pool[cell]
