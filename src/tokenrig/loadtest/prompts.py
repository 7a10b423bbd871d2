"""Prompts that no cache has seen, of a known length."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import count, repeat
from typing import Protocol

import msgspec

from tokenrig.loadtest.plan import MIN_OWN_TOKENS, Synthetic


class Prompt(msgspec.Struct, frozen=True):
    text: str
    prefix: str | None = None


class PromptSource(Protocol):
    def for_level(self, level: int) -> Iterator[Prompt]: ...


class FixedPrompt:
    def __init__(self, text: str) -> None:
        self._prompt = Prompt(text)

    def for_level(self, level: int) -> Iterator[Prompt]:
        return repeat(self._prompt)


class SyntheticPrompts:
    """Random words, whose first few spell a serial number, so that no two texts open alike.

    A text depends only on the seed, its level and its place there: never on timing.
    """

    def __init__(self, sizes: Synthetic, words: Sequence[str], seed: int, levels: int) -> None:
        self._sizes = sizes
        self._seed = seed
        self._levels = levels
        chance = random.Random(seed)
        self._words = chance.sample(words, len(words))
        openings = len(words) ** MIN_OWN_TOKENS
        self._offset = chance.randrange(openings)
        # With a step that shares no factor with the number of words, any that many serials in a
        # row differ in their first word, that many squared in their first two, and so on.
        steps = count(chance.randrange(openings))
        self._step = next(step for step in steps if math.gcd(step, len(words)) == 1)

    def for_level(self, level: int) -> Iterator[Prompt]:
        chance = random.Random(f"{self._seed}/{level}")
        serials = count(level, self._levels)
        shared = self._sizes.prefix_tokens
        prefix = self._text(next(serials), shared, chance) if shared else None
        for serial in serials:
            yield Prompt(self._text(serial, self._sizes.input_tokens - shared, chance), prefix)

    def _text(self, serial: int, length: int, chance: random.Random) -> str:
        number = self._offset + self._step * serial
        opening = []
        for _ in range(min(length, MIN_OWN_TOKENS)):
            number, digit = divmod(number, len(self._words))
            opening.append(self._words[digit])
        return " ".join(opening + chance.choices(self._words, k=length - len(opening)))
