"""The little that the scheduler needs from whatever runs the model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenrig.config.settings import ModelSettings

Logits = NDArray[np.float32]


# The tokens that each of a summary's `masses` stands for, and the most that it ranks.
MASS_BLOCK = 256
MOST_RANKED = 128


class SummaryRequest(NamedTuple):
    """What sampling will want to know about the whole of a row of logits."""

    ranked: int
    # For `masses`. 0 asks for none.
    temperature: float = 0
    normalizer: bool = False


class Summary(NamedTuple):
    # The likeliest tokens, in order. Among equals the lowest id comes first.
    ranked: list[int]
    # The largest logit, or NaN if any is.
    peak: float
    # For each block of tokens, the sum of exp((logit - peak) / temperature).
    masses: NDArray[np.float32] | None
    # The sum of exp(logit - peak).
    normalizer: float | None


class SummarizedLogits(np.ndarray[tuple[int], np.dtype[np.float32]]):
    """A row from a backend that makes summaries, on all its threads, so that sampling needn't
    pass over the vocabulary on one. A copy or a part of the row has none."""

    summary: Summary | None = None


class Slice(NamedTuple):
    """Tokens to append to a lane, which is one sequence's place in the model's cache."""

    lane: int
    start: int
    tokens: list[int]
    wants_logits: bool
    # How many tokens before the last want them too: to check guesses, or to score a prompt.
    earlier: int = 0
    # A backend may ignore it.
    summary: SummaryRequest | None = None

    @property
    def rows(self) -> int:
        return self.wants_logits * (1 + self.earlier)


class Cost(NamedTuple):
    """Roughly what a pass of decodes takes, in units of what one more token adds to it."""

    # Apart from its tokens.
    overhead: float
    # A whole pass of one token, for which there may be faster kernels.
    lone: float

    def of(self, tokens: int) -> float:
        return self.lone if tokens == 1 else self.overhead + tokens


# An estimate, on the low side: a GPU's time goes on reading the weights, whatever the tokens.
GPU_COST = Cost(16, 17)


class CacheFull(Exception):
    """The batch didn't fit after all, and nothing was changed."""


class Backend(Protocol):
    vocabulary_size: int
    # The most tokens in a lane.
    context: int
    lanes: int
    # Cells in the cache. A token takes one, however many lanes share it.
    capacity: int
    # Whether any prefix of a lane can always be used again.
    rewinds: bool
    # Whether decodes and prompt slices should share one forward pass.
    mixes: bool
    cost: Cost

    def forward(self, batch: Sequence[Slice]) -> list[Logits]:
        """For each slice that wants them, the logits of its last `1 + earlier` tokens.

        They are valid until the next call.
        """

    def shortest(self, lane: int, length: int) -> int:
        """The shortest prefix of this lane, which holds `length` tokens, that is still usable."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Makes the empty lane `target` share a usable prefix of `source`."""

    def truncate(self, lane: int, length: int) -> None:
        """Cuts a lane back to a usable prefix, or to nothing."""

    def wipe(self) -> None:
        """Erases the values that emptied lanes have left behind in their cells."""

    def use_threads(self, count: int) -> None:
        """Never more than it was made with."""


# The rows that one pass may compute for this. Each is as long as the vocabulary.
MOST_SCORED = 128


# In one pass, and of one sequence.
MOST_GUESSES = 32


def step_limits(settings: ModelSettings, lanes: int) -> tuple[int, int]:
    """The most tokens in one of the scheduler's steps, and the most of them that want logits."""
    tokens = max(settings.batch_tokens, lanes + 1)
    return tokens, min(tokens, lanes + max(MOST_GUESSES, MOST_SCORED))
