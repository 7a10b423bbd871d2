"""The interface between the embedding scheduler and whatever runs the model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenrig.backends.sizing import check_context
from tokenrig.config.settings import ModelSettings

Matrix = NDArray[np.float32]

# The memory of a pass grows with the square of its tokens.
_MODEST_CONTEXT = 8192


class Encoder(Protocol):
    vocabulary_size: int
    # The most tokens in an input.
    context: int
    # The number of dimensions of a vector.
    width: int
    # Whether vectors are given out with a length of 1.
    normalized: bool
    # Whether every input of a pass costs as much as the longest.
    pads: bool

    def read(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenizes whole texts, adding the model's own prompt and special tokens."""

    def read_bare(self, text: str) -> list[int]: ...

    def write(self, tokens: Sequence[int]) -> str: ...

    def embed(self, inputs: Sequence[Sequence[int]]) -> Matrix:
        """Returns a vector for each input.

        There are at most `slots` inputs, with at most `batch_tokens` in all unless there is only
        one.
        """

    def use_threads(self, count: int) -> None:
        """Changes the number of threads, to at most the number that it was created with."""


def choose_context(settings: ModelSettings, *, usual: int, most: int) -> int:
    """`usual` is the context that the model's makers advise, and `most` its number of positions."""
    check_context(settings, most)
    return settings.context or min(usual, most, _MODEST_CONTEXT)


def scratch_bytes(tokens: int, width: int) -> int:
    """An estimate for a pass: one layer's activations, and the attention mask."""
    return 64 * tokens * width + 6 * tokens**2
