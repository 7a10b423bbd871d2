"""Computes the frequencies of rotary position embeddings (RoPE), as transformers does."""

import math

import numpy as np
from numpy.typing import NDArray

from tokenrig.models.convert.architecture import Rope

# YaRN leaves pairs alone that turn this often in the original context, and fully slows those that
# turn at most once.
_FAST_TURNS = 32


def frequencies(rope: Rope, size: int, context: int) -> tuple[NDArray[np.float32], float]:
    """Returns the frequencies in radians per position, and the scale for sines and cosines."""
    speeds = rope.rope_theta ** -(np.arange(0, size, 2) / size)
    original = rope.original_max_position_embeddings or context
    slowed, gain = np.full(size // 2, float(rope.rope_type == "linear")), 1.0
    if rope.rope_type == "llama3":
        turns = original * speeds / math.tau
        band = max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
        slowed = np.clip((rope.high_freq_factor - turns) / band, 0, 1)
    elif rope.rope_type == "yarn":
        fast, slow = (
            size * math.log(original / (turns * math.tau)) / (2 * math.log(rope.rope_theta))
            for turns in (_FAST_TURNS, 1)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        slowed = np.clip((np.arange(size // 2) - low) / (high - low or 0.001), 0, 1)
        gain = 1 + 0.1 * math.log(max(rope.factor, 1))
    return (speeds * (1 - slowed + slowed / rope.factor)).astype(np.float32), gain
