"""Prompt lookup: proposes as draft tokens what followed the last n-gram when it came before."""

from array import array
from typing import NamedTuple

import numpy as np

# The lengths of the n-grams that are indexed.
_ORDERS = (2, 4)
# A longer match is no better evidence.
_LONGEST = 16
# The initial chance that a match continues for one more token, indexed by the bit length of the
# match's length.
_PRIOR = (0.0, 0.0, 0.4, 0.7, 0.87, 0.93)
_LEARNING = 0.15
_FACTOR = 1_000_003
# More new tokens than this are indexed at once, and nothing is learnt from them.
_ONE_BY_ONE = 32


class Draft(NamedTuple):
    tokens: list[int]
    # For each token, the chance that it and all before it are right.
    chances: list[float]


class NgramProposer:
    """Follows one list of tokens that only grows.

    Every new token is scored against what would have been drafted, so that the chances are learnt
    without costing the model anything.
    """

    def __init__(self, length: int) -> None:
        # For each n-gram's hash, the position that last followed it. A collision only loses a
        # match.
        self._places = array("i", bytes(4 * (4 * length + 8191)))
        self._read = 0
        # The current match: the `_matched` tokens before `_source` equal the last ones that were
        # read.
        self._source = self._matched = 0
        self._odds = list(_PRIOR)

    def propose(self, tokens: list[int], most: int, least_chance: float) -> Draft:
        if len(tokens) - self._read > _ONE_BY_ONE:
            self._index(tokens, len(tokens) - 1)
        while self._read < len(tokens):
            self._follow(tokens)
        draft, chance = Draft([], []), 1.0
        period = len(tokens) - self._source
        for ahead in range(most if self._matched else 0):
            chance *= self._odds[min(self._matched + ahead, _LONGEST).bit_length()]
            if chance < least_chance:
                break
            # If the source reaches the end of the tokens, the pattern is taken to repeat.
            draft.tokens.append(tokens[self._source + ahead % period])
            draft.chances.append(chance)
        return draft

    def _follow(self, tokens: list[int]) -> None:
        if self._matched:
            hit, kind = tokens[self._source] == tokens[self._read], self._matched.bit_length()
            self._odds[kind] += _LEARNING * (hit - self._odds[kind])
            self._source += 1
            self._matched = min(self._matched + 1, _LONGEST) if hit else 0
        end = self._read = self._read + 1
        places, slot = self._places, 0
        for order in range(1, min(_ORDERS[-1], end) + 1):
            slot = (slot * _FACTOR + tokens[end - order]) % len(places)
            if order in _ORDERS:
                place, places[slot] = places[slot], end
                if self._matched < _LONGEST and place < end:
                    matched = _common_ending(tokens, place, end)
                    if matched >= order and matched > self._matched:
                        self._source, self._matched = place, matched

    def _index(self, tokens: list[int], end: int) -> None:
        longest = _ORDERS[-1]
        start = max(0, self._read - longest)
        part = np.array(tokens[start:end], dtype=np.int64)
        ends = np.arange(start + longest, end + 1)
        places, slots = np.frombuffer(self._places, np.intc), np.zeros_like(ends)
        for order in range(1, longest + 1):
            slots = (slots * _FACTOR + part[longest - order : len(part) + 1 - order]) % len(places)
            if order in _ORDERS:
                places[slots] = ends
        self._read, self._matched = end, 0


def _common_ending(tokens: list[int], first: int, second: int) -> int:
    most = min(first, _LONGEST)
    for length in range(most):
        if tokens[first - 1 - length] != tokens[second - 1 - length]:
            return length
    return most
