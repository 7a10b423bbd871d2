"""Prompts that no cache has seen, of a known length."""

import math
import random
from collections.abc import Sequence
from itertools import count

from tokenrig.loadtest.rows import BLOCK_TOKENS

DEFAULT_INPUT_TOKENS = 128
# Fewer words than this can't give every request an opening of its own.
MIN_OWN_TOKENS = 4


class SyntheticPrompts:
    """Random words, whose first few spell a serial number, so that no two texts open alike.

    A text depends only on the seed, its level and its place there: never on timing.
    """

    def __init__(self, words: Sequence[str], seed: int, levels: int) -> None:
        self._seed = seed
        chance = random.Random(seed)
        self._words = chance.sample(words, len(words))
        openings = len(words) ** MIN_OWN_TOKENS
        self._offset = chance.randrange(openings)
        # With a step that shares no factor with the number of words, any that many serials in a
        # row differ in their first word, that many squared in their first two, and so on.
        self._step = _next_coprime(chance.randrange(openings), len(words))
        self._stride = _next_coprime(levels, len(words))

    def prefix(self, level: int, length: int) -> str:
        return self._text(level, length, length)

    def text(self, level: int, place: int, least: int, most: int) -> str:
        return self._text((place + 1) * self._stride + level, least, most)

    def blocks(self, ids: Sequence[int], length: int, tokens: int = BLOCK_TOKENS) -> list[str]:
        """The same id gives the same words, for as many as `length` has room for."""
        sizes = (min(tokens, left) for left in range(length, 0, -tokens))
        return [self._text(-1 - id_, size, size) for id_, size in zip(ids, sizes, strict=False)]

    def _text(self, serial: int, least: int, most: int) -> str:
        chance = random.Random((self._seed << 64) + serial % 2**64)
        length = chance.randint(least, most) if most > least else least
        number = self._offset + self._step * serial
        opening = []
        for _ in range(min(length, MIN_OWN_TOKENS)):
            number, digit = divmod(number, len(self._words))
            opening.append(self._words[digit])
        return " ".join(opening + chance.choices(self._words, k=length - len(opening)))


def _next_coprime(least: int, other: int) -> int:
    return next(number for number in count(least) if math.gcd(number, other) == 1)
