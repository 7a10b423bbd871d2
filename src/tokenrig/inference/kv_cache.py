"""Which tokens each lane of the backend holds, and which lanes share cells."""

from typing import NamedTuple

import numpy as np

from tokenrig.backends.backend import Backend

# Evicting from the end of a lane takes this much at least, so that it isn't needed every step.
_TRIM = 128


class Match(NamedTuple):
    lane: int
    # Tokens that can be taken from `lane`.
    length: int
    # The longest prefix that any lane shares, usable or not.
    common: int


NO_MATCH = Match(0, 0, 0)


class PrefixCache:
    """A lane is busy (a sequence runs in it), idle (kept for whoever comes next) or empty."""

    def __init__(self, backend: Backend, context: int, *, reuse: bool) -> None:
        self._backend = backend
        self.reuse = reuse
        self._tokens = np.zeros((backend.lanes, context), dtype=np.int32)
        self._lengths = [0] * backend.lanes
        # Lanes only ever share prefixes, so one number a pair gives an exact count of cells.
        # Equal tokens are not enough: computed apart, they lie in different cells.
        self._shared = np.zeros((backend.lanes, backend.lanes), dtype=np.int64)
        self._busy: set[int] = set()
        # An ordered set, least recently used first.
        self._idle: dict[int, None] = {}
        self.used = 0

    def match(self, tokens: list[int]) -> Match:
        """Never covers the last token: it must go through the model to give logits."""
        held = [lane for lane, length in enumerate(self._lengths) if length]
        width = min(len(tokens) - 1, max(self._lengths))
        if not self.reuse or width == 0:
            return NO_MATCH
        differs = self._tokens[held, :width] != np.array(tokens[:width], dtype=np.int32)
        alike = np.where(differs.any(axis=1), differs.argmax(axis=1), width).tolist()
        found = [(min(n, self._lengths[lane]), lane) for n, lane in zip(alike, held, strict=True)]
        # Among equals, a lane with nothing after the prefix: it can be taken over.
        found.sort(key=lambda pair: (-pair[0], self._lengths[pair[1]]))
        for length, lane in found:
            if length and length >= self._backend.shortest(lane, self._lengths[lane]):
                return Match(lane, length, found[0][0])
        return Match(0, 0, found[0][0])

    def room(self, match: Match) -> int:
        """Cells that would be left if every idle lane were dropped, after opening `match`."""
        busy = list(self._busy)
        with_earlier = np.tril(self._shared[np.ix_(busy, busy)], -1).max(axis=1, initial=0)
        pinned = sum(self._lengths[lane] for lane in busy) - int(with_earlier.sum())
        if match.lane not in self._busy:
            pinned += max(0, match.length - int(self._shared[match.lane, busy].max(initial=0)))
        return self._backend.capacity - pinned

    def open(self, match: Match) -> int:
        """A busy lane that holds the match."""
        source, length = match.lane, match.length
        idle_source = length > 0 and source in self._idle
        # An unrewindable lane is left as it is: others may want to start from this very point.
        takes_over = idle_source and self._backend.rewinds and length == self._lengths[source]
        lane = None if takes_over else self._vacate(keep=source if length else None)
        if lane is None:
            assert idle_source, "more sequences than lanes"
            lane = source
            del self._idle[lane]
            self._truncate(lane, length)
        elif length:
            self._copy(source, lane, length)
            # Sharing a template's opening words is no reason to keep a long conversation.
            if idle_source and 2 * length >= self._lengths[source]:
                self._idle[source] = self._idle.pop(source)
        self._busy.add(lane)
        return lane

    def extend(self, lane: int, tokens: list[int]) -> None:
        start = self._lengths[lane]
        self._tokens[lane, start : start + len(tokens)] = tokens
        self._lengths[lane] += len(tokens)
        self.used += len(tokens)

    def rewind(self, lane: int, length: int) -> None:
        """Takes back the wrong guesses at the end of a busy lane."""
        self._truncate(lane, length)

    def checkpoint(self, lane: int) -> None:
        """Keeps the lane's present state in an idle lane, if there is one to be had."""
        spare = self._vacate(keep=None)
        if spare is not None:
            self._copy(lane, spare, self._lengths[lane])
            self._idle[spare] = None

    def release(self, lane: int) -> None:
        self._busy.remove(lane)
        if self.reuse and self._lengths[lane]:
            self._idle[lane] = None
        else:
            self._truncate(lane, 0)

    def make_room(self, cells: int) -> bool:
        """Evicts from idle lanes until `cells` are free. False if even that is not enough."""
        while (lacking := self.used + cells - self._backend.capacity) > 0:
            if not self._idle:
                return False
            lane = next(iter(self._idle))
            rest = self._lengths[lane] - max(lacking, _TRIM)
            if self._backend.rewinds and rest > 0:
                self._truncate(lane, rest)
            else:
                self.drop_oldest()
        return True

    def drop_oldest(self, keep: int | None = None) -> int | None:
        """Empties the least recently used idle lane other than `keep`, and returns it."""
        lane = next((lane for lane in self._idle if lane != keep), None)
        if lane is not None:
            del self._idle[lane]
            self._truncate(lane, 0)
        return lane

    def wipe(self) -> None:
        """Leaves no trace of anything computed. No lane may be busy."""
        while self._idle:
            self.drop_oldest()
        self._backend.wipe()

    def _vacate(self, keep: int | None) -> int | None:
        for lane, length in enumerate(self._lengths):
            if length == 0 and lane not in self._busy:
                return lane
        return self.drop_oldest(keep)

    def _copy(self, source: int, target: int, length: int) -> None:
        self._backend.copy(source, target, length)
        self._tokens[target, :length] = self._tokens[source, :length]
        self._lengths[target] = length
        shared = np.minimum(self._shared[source], length)
        shared[source] = length
        self._shared[target, :] = self._shared[:, target] = shared

    def _truncate(self, lane: int, length: int) -> None:
        if length == self._lengths[lane]:
            return
        self._backend.truncate(lane, length)
        self.used -= self._lengths[lane] - max(length, int(self._shared[lane].max()))
        self._lengths[lane] = length
        self._shared[lane, :] = self._shared[:, lane] = np.minimum(self._shared[lane], length)
