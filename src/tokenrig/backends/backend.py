"""The interface between the scheduler and whatever runs the model's forward passes.

As in llama.cpp, the KV cache is a pool of cells, one for each token, and a `seq_id` below
`max_seqs` names a sequence of them.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenrig.config.settings import ModelSettings

Logits = NDArray[np.float32]


# How many tokens each of a summary's `masses` covers, and how many a summary can rank.
MASS_BLOCK = 256
MOST_RANKED = 128


class SummaryRequest(NamedTuple):
    """The statistics of a row of logits that the sampler will need."""

    ranked: int
    # The temperature at which to compute `masses`. With 0 they are left out.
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
    """A row of logits with its `Summary`. A copy or a slice of the row has none.

    A backend can compute the summary on all its threads, which saves the sampler a pass over the
    vocabulary on one.
    """

    summary: Summary | None = None


class Slice(NamedTuple):
    """One sequence's part of a batch: tokens to append to it, from position `start`."""

    seq_id: int
    start: int
    tokens: list[int]
    wants_logits: bool
    # How many tokens before the last also need logits, to verify drafts or to score a prompt.
    earlier: int = 0
    # A backend may ignore it.
    summary: SummaryRequest | None = None

    @property
    def rows(self) -> int:
        return self.wants_logits * (1 + self.earlier)


class Cost(NamedTuple):
    """Roughly what a pass of decodes takes, in units of what one more token adds to it."""

    # The fixed cost of a pass.
    overhead: float
    # The total cost of a pass with a single token, for which there may be faster kernels.
    lone: float

    def of(self, tokens: int) -> float:
        return self.lone if tokens == 1 else self.overhead + tokens


# An estimate, on the low side: a GPU's time goes on reading the weights, whatever the tokens.
GPU_COST = Cost(16, 17)


class CacheFull(Exception):
    """The batch didn't fit after all, and nothing was changed."""


class Backend(Protocol):
    vocabulary_size: int
    # The most tokens in a sequence.
    context: int
    max_seqs: int
    # Cells in the cache. A token takes one, however many sequences share it.
    capacity: int
    # Whether a sequence can always be cut back to any prefix. Recurrent states and sliding windows
    # don't allow that.
    rewinds: bool
    # Whether decodes and prompt slices should share one forward pass.
    mixes: bool
    cost: Cost

    def forward(self, batch: Sequence[Slice]) -> list[Logits]:
        """For each slice that wants them, the logits of its last `1 + earlier` tokens.

        They are valid until the next call.
        """

    def shortest(self, seq_id: int, length: int) -> int:
        """The shortest prefix that is still usable, of a sequence that holds `length` tokens."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Makes the empty sequence `target` share a usable prefix of `source`."""

    def truncate(self, seq_id: int, length: int) -> None:
        """Cuts a sequence back to a usable prefix, or to nothing."""

    def wipe(self) -> None:
        """Erases the values that are left in freed KV cells."""

    def use_threads(self, count: int) -> None:
        """Changes the number of threads, to at most the number that it was created with."""


# The most rows of logits that one pass computes to score prompts. Each is as long as the
# vocabulary.
MAX_PROMPT_LOGITS = 128


# The most draft tokens in one pass, for all sequences together.
MAX_DRAFT_TOKENS = 32


def step_limits(settings: ModelSettings, max_seqs: int) -> tuple[int, int]:
    """The most tokens in one of the scheduler's steps, and the most of them that want logits."""
    tokens = max(settings.batch_tokens, max_seqs + 1)
    return tokens, min(tokens, max_seqs + max(MAX_DRAFT_TOKENS, MAX_PROMPT_LOGITS))
