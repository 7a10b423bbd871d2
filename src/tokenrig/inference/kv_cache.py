"""The prefix cache: which tokens the backend's KV cache holds, and what to evict from it.

As in llama.cpp, the KV cache is a pool of cells, one for each token, and a `seq_id` names a
sequence of them. Sequences with a common prefix can share its cells.
"""

from typing import NamedTuple

import numpy as np

from tokenrig.backends.backend import Backend

# The fewest tokens to evict from the end of a sequence, so that not every step has to evict.
_TRIM = 128


class Match(NamedTuple):
    """The cached sequence from which a prompt can take the longest prefix."""

    seq_id: int
    # How many tokens can be taken from `seq_id`.
    length: int
    # The longest prefix that any sequence shares, usable or not.
    common: int


NO_MATCH = Match(0, 0, 0)


class PrefixCache:
    """Each `seq_id` is busy (a request runs in it), idle (kept for its prefix) or empty."""

    def __init__(self, backend: Backend, context: int, *, reuse: bool) -> None:
        self._backend = backend
        self.reuse = reuse
        self._tokens = np.zeros((backend.max_seqs, context), dtype=np.int32)
        self._lengths = [0] * backend.max_seqs
        # For each pair of sequences, the length of the prefix whose cells they share. This gives an
        # exact count of cells. Comparing tokens would not, since equal tokens that were computed
        # separately lie in different cells.
        self._shared = np.zeros((backend.max_seqs, backend.max_seqs), dtype=np.int64)
        self._busy: set[int] = set()
        # An ordered set, least recently used first.
        self._idle: dict[int, None] = {}
        self.used = 0

    def match(self, tokens: list[int]) -> Match:
        """Finds the longest usable prefix, short of the last token, whose logits are needed."""
        held = [seq_id for seq_id, length in enumerate(self._lengths) if length]
        width = min(len(tokens) - 1, max(self._lengths))
        if not self.reuse or width == 0:
            return NO_MATCH
        differs = self._tokens[held, :width] != np.array(tokens[:width], dtype=np.int32)
        alike = np.where(differs.any(axis=1), differs.argmax(axis=1), width).tolist()
        found = [
            (min(n, self._lengths[seq_id]), seq_id) for n, seq_id in zip(alike, held, strict=True)
        ]
        # On a tie, prefer a sequence with nothing after the prefix, since it can be taken over.
        found.sort(key=lambda pair: (-pair[0], self._lengths[pair[1]]))
        for length, seq_id in found:
            if length and length >= self._backend.shortest(seq_id, self._lengths[seq_id]):
                return Match(seq_id, length, found[0][0])
        return Match(0, 0, found[0][0])

    def room(self, match: Match) -> int:
        """Counts the cells left free after opening `match` and evicting every idle sequence."""
        busy = list(self._busy)
        with_earlier = np.tril(self._shared[np.ix_(busy, busy)], -1).max(axis=1, initial=0)
        pinned = sum(self._lengths[seq_id] for seq_id in busy) - int(with_earlier.sum())
        if match.seq_id not in self._busy:
            pinned += max(0, match.length - int(self._shared[match.seq_id, busy].max(initial=0)))
        return self._backend.capacity - pinned

    def open(self, match: Match) -> int:
        """Returns a `seq_id` that holds the matched prefix, and marks it busy."""
        source, length = match.seq_id, match.length
        idle_source = length > 0 and source in self._idle
        # A sequence that can't be rewound is copied instead, since others may want to start from
        # exactly this point.
        takes_over = idle_source and self._backend.rewinds and length == self._lengths[source]
        seq_id = None if takes_over else self._vacate(keep=source if length else None)
        if seq_id is None:
            assert idle_source, "more running sequences than max_seqs"
            seq_id = source
            del self._idle[seq_id]
            self._truncate(seq_id, length)
        elif length:
            self._copy(source, seq_id, length)
            # The source counts as recently used only if much of it matched. Matching a chat
            # template's opening words is no reason to keep a long conversation.
            if idle_source and 2 * length >= self._lengths[source]:
                self._idle[source] = self._idle.pop(source)
        self._busy.add(seq_id)
        return seq_id

    def extend(self, seq_id: int, tokens: list[int]) -> None:
        start = self._lengths[seq_id]
        self._tokens[seq_id, start : start + len(tokens)] = tokens
        self._lengths[seq_id] += len(tokens)
        self.used += len(tokens)

    def rewind(self, seq_id: int, length: int) -> None:
        """Removes rejected draft tokens from the end of a busy sequence."""
        self._truncate(seq_id, length)

    def checkpoint(self, seq_id: int) -> None:
        """Saves a copy of the sequence as an idle one, if a `seq_id` can be found for it."""
        spare = self._vacate(keep=None)
        if spare is not None:
            self._copy(seq_id, spare, self._lengths[seq_id])
            self._idle[spare] = None

    def release(self, seq_id: int) -> None:
        self._busy.remove(seq_id)
        if self.reuse and self._lengths[seq_id]:
            self._idle[seq_id] = None
        else:
            self._truncate(seq_id, 0)

    def make_room(self, cells: int) -> bool:
        """Evicts from idle sequences until `cells` are free. False if even that is not enough."""
        while (lacking := self.used + cells - self._backend.capacity) > 0:
            if not self._idle:
                return False
            seq_id = next(iter(self._idle))
            rest = self._lengths[seq_id] - max(lacking, _TRIM)
            if self._backend.rewinds and rest > 0:
                self._truncate(seq_id, rest)
            else:
                self.drop_oldest()
        return True

    def drop_oldest(self, keep: int | None = None) -> int | None:
        """Empties the least recently used idle sequence other than `keep`, and returns it."""
        seq_id = next((seq_id for seq_id in self._idle if seq_id != keep), None)
        if seq_id is not None:
            del self._idle[seq_id]
            self._truncate(seq_id, 0)
        return seq_id

    def wipe(self) -> None:
        """Empties the cache and erases its values. No sequence may be busy."""
        while self._idle:
            self.drop_oldest()
        self._backend.wipe()

    def _vacate(self, keep: int | None) -> int | None:
        for seq_id, length in enumerate(self._lengths):
            if length == 0 and seq_id not in self._busy:
                return seq_id
        return self.drop_oldest(keep)

    def _copy(self, source: int, target: int, length: int) -> None:
        self._backend.copy(source, target, length)
        self._tokens[target, :length] = self._tokens[source, :length]
        self._lengths[target] = length
        shared = np.minimum(self._shared[source], length)
        shared[source] = length
        self._shared[target, :] = self._shared[:, target] = shared

    def _truncate(self, seq_id: int, length: int) -> None:
        if length == self._lengths[seq_id]:
            return
        self._backend.truncate(seq_id, length)
        self.used -= self._lengths[seq_id] - max(length, int(self._shared[seq_id].max()))
        self._lengths[seq_id] = length
        self._shared[seq_id, :] = self._shared[:, seq_id] = np.minimum(self._shared[seq_id], length)
