"""The logprobs of a prompt's own tokens. Each row of logits is reduced to a few numbers at once."""

from collections.abc import Iterable, Iterator

import numpy as np

from tokenrig.backends.backend import Logits
from tokenrig.core.events import UNSCORED
from tokenrig.inference.sampling import logprobs

_MOST_KEPT = 256


class Scores:
    """The logprobs of one prompt, which its choices share. They are filled in from the front."""

    def __init__(self, prompt: list[int], top: int) -> None:
        self.prompt, self.top = np.array(prompt, np.int32), top
        # How many tokens have their scores. The first has none to get.
        self.known = 1
        self._ids = np.zeros((len(prompt), 1 + top), np.int32)
        self._values = np.zeros((len(prompt), 1 + top))

    @property
    def complete(self) -> bool:
        return self.known == len(self.prompt)

    def take(self, first: int, rows: Iterable[Logits]) -> None:
        """Scores tokens from consecutive rows of logits, which begin at position `first`."""
        for place, logits in enumerate(rows, first + 1):
            if place == self.known and not self.complete:
                ids, values = zip(*logprobs(logits, self.prompt.item(place), self.top), strict=True)
                self._ids[place, : len(ids)], self._values[place, : len(ids)] = ids, values
                self.known += 1

    def adopt(self, other: "Scores") -> None:
        """Copies the other prompt's logprobs for the prefix that the two share."""
        width = min(len(self.prompt), other.known)
        if width > self.known and other.top >= self.top:
            differs = self.prompt[:width] != other.prompt[:width]
            alike = int(differs.argmax()) if differs.any() else width
            new, columns = slice(self.known, alike), slice(1 + self.top)
            self._ids[new], self._values[new] = (
                other._ids[new, columns],
                other._values[new, columns],
            )
            self.known = max(self.known, alike)

    def __iter__(self) -> Iterator[list[tuple[int, float]]]:
        """Yields (id, logprob) pairs for each token: its own, and then those of the top tokens."""
        yield [(self.prompt.item(0), UNSCORED)]
        for ids, values in zip(self._ids[1:].tolist(), self._values[1:].tolist(), strict=True):
            yield list(zip(ids, values, strict=True))


class RecentScores:
    """The logprobs of recent prompts.

    The KV cache holds no logits, so a prompt that is scored can skip a cached prefix only if that
    prefix's logprobs were kept too.
    """

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        # An ordered set, oldest first.
        self._kept: dict[Scores, None] = {}

    def fill(self, scores: Scores) -> None:
        for other in self._kept:
            scores.adopt(other)

    def keep(self, scores: Scores) -> None:
        kept = self._kept
        kept[scores] = None
        while len(kept) > _MOST_KEPT or sum(len(one.prompt) for one in kept) > self._most_tokens:
            del kept[next(iter(kept))]
