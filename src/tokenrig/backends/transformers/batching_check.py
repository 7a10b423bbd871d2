"""Finds out at load how a model can be run, by running it.

A few tokens go through the model as `generate` would send them. Another way of running it is used
only if it gives the same logits.
"""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import cache_utils

from tokenrig.backends.backend import Backend, Logits, Slice
from tokenrig.backends.sizing import Sizes
from tokenrig.backends.transformers.attention import IMPLEMENTATION, Unbatchable
from tokenrig.backends.transformers.network import Network, running
from tokenrig.backends.transformers.packed import PackedBackend
from tokenrig.backends.transformers.single import SingleBackend, held_bytes
from tokenrig.core.errors import CannotRun, Unavailable

_SIZES = Sizes(context=16, cache_tokens=64, max_seqs=3)
_LONG, _SHORT, _FORK, _STEPS = 11, 4, 6, 2
# Rounding alone gives far less than this, as a share of the logits' spread.
_TOLERANCE = {torch.float32: 0.001, torch.float16: 0.03}
_COARSEST_TOLERANCE = 0.15
# They hold a key and a value for each token, and nothing else.
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}


class Footprint(NamedTuple):
    token_bytes: float
    seq_bytes: int


class BatchingCheck:
    def __init__(self, network: Network) -> None:
        self._network = network
        chance = random.Random(0)
        # The ends of a vocabulary hold special and untrained tokens.
        usual = range(network.vocabulary_size // 8, network.vocabulary_size // 2)
        self._long = chance.choices(usual, k=_LONG + _STEPS)
        self._short = chance.choices(usual, k=_SHORT + _STEPS)
        own = SingleBackend(network, _SIZES, resumes=False)
        self._expected_long = _read(own, 0, self._long, 0)
        self._expected_short = _read(own, 1, self._short, 0)
        long, short = held_bytes(own.carried(0)), held_bytes(own.carried(1))
        token_bytes = max(0, long - short) / (_LONG - _SHORT)
        # The memory that the model's own cache takes.
        self.footprint = Footprint(token_bytes, max(0, int(long - token_bytes * len(self._long))))
        cache: Any = own.carried(0).get("cache")
        self._plain = type(cache) is cache_utils.DynamicCache and all(
            type(layer).__name__ in _PLAIN_LAYERS for layer in cache.layers
        )

    def batch(self) -> Footprint:
        """Sets the model up for `PackedBackend`, or restores it and raises `Unbatchable`."""
        model = self._network.model
        if not self._plain:
            raise Unbatchable("its cache holds more than keys and values, as a recurrent one does")
        if not self._network.takes_positions:
            raise Unbatchable("it can't be told its tokens' positions")
        usual = model.config._attn_implementation
        try:
            model.set_attn_implementation(IMPLEMENTATION)
            return self._run_packed()
        except Unavailable:
            raise
        except Exception as error:  # Any model's code may meet a mask that it doesn't expect.
            model.set_attn_implementation(usual)
            if isinstance(error, Unbatchable):
                raise
            raise Unbatchable("it has attention code of its own") from error

    def check_single(self) -> None:
        """Refuses a model with a generation loop of its own, which would write nonsense in ours."""
        prompt = self._long[:_LONG]
        with running():
            reply, expected = self._network.generate(prompt, _STEPS + 1)
        backend = SingleBackend(self._network, _SIZES, resumes=False)
        if not self._agree(_read(backend, 0, prompt + reply[:_STEPS], 0), list(expected)):
            raise CannotRun(
                "A token at a time, this model computes NaN, or other logits than in transformers' "
                "generate. Try weights = f32, or a GGUF version of it."
            )

    def resumes(self) -> bool:
        """Whether a prompt may come in slices, and go on from a copy of the cache."""
        backend = SingleBackend(self._network, _SIZES, resumes=True)
        # Near the end, so that whatever the model forgets at the cut shows.
        cut = _LONG - 2
        try:
            backend.forward([Slice(0, 0, self._long[:cut], False)])
            backend.copy(0, 1, cut)
            rows = [row for seq_id in (0, 1) for row in _read(backend, seq_id, self._long, cut)]
        except Unavailable:
            raise
        except Exception:  # `generate` does neither, so models need not allow for them.
            return False
        return self._agree(rows, self._expected_long * 2)

    def _run_packed(self) -> Footprint:
        """Slices beside decodes, sequences of different lengths, and a shared prefix."""
        backend, long, short = PackedBackend(self._network, _SIZES), self._long, self._short
        rows = backend.forward(
            [Slice(0, 0, long[:_FORK], False), Slice(1, 0, short[:_SHORT], True)]
        )
        if not backend.pool.layers:
            raise Unbatchable("it has attention code of its own")
        backend.copy(0, 2, _FORK)
        rows += backend.forward([Slice(2, _FORK, long[_FORK:_LONG], True), _step(1, short, _SHORT)])
        rows += backend.forward([_step(2, long, _LONG), _step(1, short, _SHORT + 1)])
        rows += backend.forward([_step(2, long, _LONG + 1)])
        pairs = zip(self._expected_short, self._expected_long, strict=True)
        if not self._agree(rows, [row for pair in pairs for row in pair]):
            raise Unbatchable("a trial batch changed its logits")
        return Footprint(backend.pool.token_bytes, 0)

    def _agree(self, rows: list[Logits], expected: list[Logits]) -> bool:
        dtype = self._network.model.dtype
        ours, theirs = np.array(rows), np.array(expected)
        # Some models rule tokens out with infinities.
        counted = np.isfinite(theirs).all(axis=0)
        if not counted.any():
            return False
        ours, theirs = ours[:, counted].astype(float), theirs[:, counted].astype(float)
        # Adding a constant to all logits changes nothing, and coarse rounding does that a lot.
        errors = (ours - theirs).std(axis=1) / theirs.std(axis=1).clip(1e-9)
        # In 16 bits, rounding can send one token to another expert.
        error = errors.max() if dtype == torch.float32 else np.sort(errors)[-2]
        return bool(error <= _TOLERANCE.get(dtype, _COARSEST_TOLERANCE))


def _read(backend: Backend, seq_id: int, tokens: list[int], start: int) -> list[Logits]:
    """The rest of a prompt at once, then a token at a time."""
    end = len(tokens) - _STEPS
    steps = (_step(seq_id, tokens, place) for place in range(end, len(tokens)))
    return [
        backend.forward([s])[0] for s in (Slice(seq_id, start, tokens[start:end], True), *steps)
    ]


def _step(seq_id: int, tokens: list[int], place: int) -> Slice:
    return Slice(seq_id, place, [tokens[place]], True)
