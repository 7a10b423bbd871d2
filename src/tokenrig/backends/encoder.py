"""The little that embedding needs from whatever runs the model."""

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
    # The numbers in a vector.
    width: int
    # Whether vectors are given out with a length of 1.
    normalized: bool
    # Whether every input of a pass costs as much as the longest.
    pads: bool

    def read(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, however many, with all that the model puts around them."""

    def read_bare(self, text: str) -> list[int]: ...

    def write(self, tokens: Sequence[int]) -> str: ...

    def embed(self, inputs: Sequence[Sequence[int]]) -> Matrix:
        """A row for each of at most `slots` inputs: one alone, or `batch_tokens` in all."""

    def use_threads(self, count: int) -> None:
        """Never more than it was made with."""


def choose_context(settings: ModelSettings, *, usual: int, most: int) -> int:
    """`usual` is what the model's makers give it, and `most` what it has positions for."""
    check_context(settings, most)
    return settings.context or min(usual, most, _MODEST_CONTEXT)


def scratch_bytes(tokens: int, width: int) -> int:
    """An estimate for a pass: one layer's activations, and the attention mask."""
    return 64 * tokens * width + 6 * tokens**2
