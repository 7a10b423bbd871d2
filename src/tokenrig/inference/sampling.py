"""From logits to a token, in transformers' order.

That is: bias, penalties, grammar, temperature, top-k, top-p, min-p.
Nothing here sorts the whole vocabulary unless the answer really needs all of it.
"""

import functools
import math
import random
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenrig.backends.backend import MASS_BLOCK, MOST_RANKED, Logits, Summary, SummaryRequest
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.events import IMPOSSIBLE
from tokenrig.core.requests import Sampling

Ids = NDArray[np.intp]

# Colder than this is greedy, and dividing by it would overflow.
_COLDEST = 1e-5
_LOWEST = np.float32(-1e30)
# Top-p and min-p seldom keep more tokens than this.
_USUAL_NUCLEUS = 48


class GrammarFailed(InvalidInput):
    default_code = "grammar_failed"

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The reply's grammar could not be followed: {cause.rstrip('.')}. "
            "Simplify the schemas, or offer fewer tools."
        )


class Constraint(Protocol):
    """Says which tokens a grammar allows next. Any method may raise `GrammarFailed`."""

    # Whether nothing more can come.
    complete: bool

    def forced(self) -> int | None:
        """The next token, if the grammar leaves no choice of text. It must then be taken."""

    def allows(self, token: int) -> bool:
        """Checks one token, which is much cheaper than computing `allowed`."""

    def allowed(self) -> Ids:
        """Returns every allowed token. There is always at least one."""

    def take(self, token: int) -> None: ...


class Sampler:
    grammar_matcher: Constraint | None = None

    def __init__(
        self,
        options: Sampling,
        bias: Mapping[int, float],
        prompt: Sequence[int],
        rng: random.Random,
    ) -> None:
        self._temperature = 1.0 if options.temperature is None else options.temperature
        self._top_k = max(options.top_k or 0, 0)
        self._top_p = 1.0 if options.top_p is None else options.top_p
        self._min_p = options.min_p or 0.0
        self._frequency = options.frequency_penalty or 0.0
        self._presence = options.presence_penalty or 0.0
        self._repetition = options.repetition_penalty or 1.0
        self._bias = bias
        self._rng = rng
        self._counts: Counter[int] = Counter()
        self._prompt = prompt
        self._adjusts = bool(bias or self._frequency or self._presence or self._repetition != 1)

    def summary_request(self, top_logprobs: int | None) -> SummaryRequest:
        """What a backend can work out beforehand for `choose`, and for `logprobs` if asked."""
        ranked, temperature = 1, 0.0
        if self._temperature >= _COLDEST and not self._adjusts:
            if self._top_k:
                ranked = min(self._top_k, MOST_RANKED)
            else:
                ranked = _USUAL_NUCLEUS if self._top_p < 1 or self._min_p else 1
                temperature = self._temperature
        return SummaryRequest(max(ranked, top_logprobs or 0), temperature, top_logprobs is not None)

    def choose(self, logits: Logits) -> int:
        """Samples the next token, without modifying `logits`."""
        if self._adjusts:
            logits = self._adjusted(logits)
        token = (
            self._sample(logits)
            if self.grammar_matcher is None
            else self._sample_constrained(logits, self.grammar_matcher)
        )
        if self._adjusts:
            self._counts[token] += 1
            self._seen.add(token)
        return token

    @functools.cached_property
    def _seen(self) -> set[int]:
        """Made on first use, or every waiting choice would hold one as large as its prompt."""
        return set(self._prompt) if self._repetition != 1 else set()

    def _sample(self, logits: Logits) -> int:
        if self._temperature < _COLDEST:
            return _likeliest(logits)[0]
        token, summary = None, _summary(logits)
        if 0 < self._top_k <= MOST_RANKED:
            token = self._draw_among(logits, _ranked(logits, self._top_k))
        elif summary is not None and summary.masses is not None:
            peak = _finite(summary.peak)
            if self._top_p >= 1 and not self._min_p:
                return _pick_by_blocks(
                    summary.masses, lambda block: self._weights(logits[block], peak), self._rng
                )
            usual = summary.ranked[:_USUAL_NUCLEUS]
            token = self._draw_among(logits, usual, float(summary.masses.sum()))
        return self._draw(logits, _likeliest(logits)[1]) if token is None else token

    def _sample_constrained(self, logits: Logits, grammar_matcher: Constraint) -> int:
        """Samples a token that the grammar allows.

        Computing the mask is slow, so it first samples from all tokens, and masks only if the
        result is not allowed. That gives the same distribution as masking first, except with top-k,
        top-p or min-p, for which it always masks.
        """
        # This raises on NaN. It must come before the matcher advances, since the step is then
        # redone.
        likeliest, _ = _likeliest(logits)
        token = grammar_matcher.forced()
        greedy = self._temperature < _COLDEST
        if token is None and (greedy or not (self._top_k or self._top_p < 1 or self._min_p)):
            drawn = likeliest if greedy else self._sample(logits)
            token = drawn if grammar_matcher.allows(drawn) else None
        if token is None:
            ids = grammar_matcher.allowed()
            # A model may rule out all that the grammar allows.
            token = ids.item(self._sample(np.maximum(logits.take(ids), _LOWEST)))
        grammar_matcher.take(token)
        return token

    def _adjusted(self, logits: Logits) -> Logits:
        logits = logits.copy()
        if self._bias:
            logits[list(self._bias)] += np.fromiter(self._bias.values(), np.float32)
        if self._repetition != 1:
            ids = np.fromiter(self._seen, np.intp, len(self._seen))
            seen = logits[ids]
            logits[ids] = np.where(seen > 0, seen / self._repetition, seen * self._repetition)
        if self._counts and (self._frequency or self._presence):
            counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
            logits[list(self._counts)] -= counts * self._frequency + self._presence
        return logits

    def _draw_among(
        self, logits: Logits, ranked: list[int], total: float | None = None
    ) -> int | None:
        """Samples from `ranked`, the likeliest tokens. They are the top k, unless `total` is given.

        `total` is the weight of the whole vocabulary. With it, the result is None if top-p and
        min-p would keep more tokens than these. This is plain Python, because numpy calls are slow
        just after a forward pass, when the CPU's caches are cold.
        """
        values, scale = logits.take(ranked).tolist(), 1 / self._temperature
        weights = [math.exp((value - values[0]) * scale) for value in values]
        mass = list(accumulate(weights))
        kept = bisect_left(mass, self._top_p * (total or mass[-1])) + 1
        if self._min_p:
            kept = min(kept, sum(weight >= self._min_p for weight in weights))
        if total is not None and kept >= len(ranked):
            return None
        return ranked[bisect_right(mass, self._rng.random() * mass[kept - 1])]

    def _draw(self, logits: Logits, peak: float) -> int:
        if 0 < self._top_k < len(logits):
            ids = largest(logits, self._top_k)
            weights = self._weights(logits[ids], peak)
            mass = weights.cumsum(dtype=np.float64)
            wanted = self._top_p * mass[-1]
        else:
            weights = self._weights(logits, peak)
            if self._top_p >= 1:
                if self._min_p:
                    weights *= weights >= self._min_p
                masses = np.add.reduceat(weights, np.arange(0, len(weights), MASS_BLOCK))
                return _pick_by_blocks(masses, weights.__getitem__, self._rng)
            total = float(weights.sum())
            wanted = self._top_p * total
            ids = _nucleus(weights, wanted, total)
            weights = weights[ids]
            mass = weights.cumsum(dtype=np.float64)
        kept = min(len(ids), int(mass.searchsorted(wanted)) + 1)
        if self._min_p:
            kept = min(kept, int(np.count_nonzero(weights >= self._min_p)))
        return int(ids[_pick(mass[:kept], self._rng)])

    def _weights(self, logits: Logits, peak: float) -> Logits:
        """Probabilities, relative to the likeliest token's."""
        weights = logits - np.float32(peak)
        if self._temperature != 1:
            weights *= np.float32(1 / self._temperature)
        np.exp(weights, out=weights)
        return weights


def largest(values: Logits, count: int) -> Ids:
    """The indexes of the `count` largest values, largest first."""
    return _descending(values, _top_candidates(values, count))[:count]


def logprobs(logits: Logits, chosen: int, count: int) -> list[tuple[int, float]]:
    """The model's own log-probabilities: of `chosen`, then of the `count` likeliest tokens."""
    peak, summary = _likeliest(logits)[1], _summary(logits)
    total = (summary and summary.normalizer) or np.exp(logits - peak).sum()
    normalizer = peak + math.log(total)
    ids = [chosen, *(_ranked(logits, count) if count else ())]
    return [(token, max(float(logits[token]) - normalizer, IMPOSSIBLE)) for token in ids]


def _summary(logits: Logits) -> Summary | None:
    return getattr(logits, "summary", None)


def _ranked(logits: Logits, count: int) -> list[int]:
    if (summary := _summary(logits)) is not None and count <= len(summary.ranked):
        _finite(summary.peak)
        return summary.ranked[:count]
    ranked: list[int] = largest(logits, count).tolist()
    _finite(logits.item(ranked[0]) if ranked else math.nan)
    return ranked


def _likeliest(logits: Logits) -> tuple[int, float]:
    if (summary := _summary(logits)) is not None:
        return summary.ranked[0], _finite(summary.peak)
    # argmax takes NaN for the largest value, so this one test finds any.
    token = int(logits.argmax())
    return token, _finite(logits.item(token))


def _finite(peak: float) -> float:
    if not math.isfinite(peak):
        raise TokenrigError(
            "The model computed NaN or infinite logits. Its file may be damaged; "
            "if not, try other weights or, on llamacpp, cache_type = 'f32'.",
            code="invalid_logits",
        )
    return peak


def _top_candidates(values: Logits, count: int) -> Ids:
    """The indexes of the `count` largest values and a few more. Empty if any value is NaN."""
    columns = min(max(1024, 4 * count), len(values))
    whole = len(values) // columns * columns
    # `count` columns each hold a value of at least `floor`, so no winner is below it. Few other
    # values reach it, and two vectorized passes are much cheaper than partitioning everything.
    peaks = np.maximum.reduce(values[:whole].reshape(-1, columns))
    if whole < len(values):
        rest = peaks[: len(values) - whole]
        np.maximum(rest, values[whole:], out=rest)
    peaks.sort()
    # NaN is sorted last, and nothing compares as at least NaN.
    floor = peaks[-1] if math.isnan(peaks[-1]) else peaks[-min(count, columns)]
    ids: Ids = (values >= floor).nonzero()[0]
    return ids


def _descending(values: Logits, ids: Ids) -> Ids:
    return ids[(-values[ids]).argsort(kind="stable")]


def _nucleus(weights: Logits, wanted: float, total: float) -> Ids:
    """The heaviest tokens, in order, and enough of them to weigh `wanted`."""
    # All the tokens below the last floor together weigh less than what top-p leaves out.
    last = (total - wanted) / len(weights)
    for floor in (1e-2, 1e-3, 1e-4, 1e-5, last):
        ids = (weights >= max(floor, last)).nonzero()[0]
        if weights[ids].sum() >= wanted:
            break
    return _descending(weights, ids)


def _pick(mass: NDArray[np.float64], rng: random.Random) -> int:
    return int(mass.searchsorted(rng.random() * mass[-1], side="right"))


def _pick_by_blocks(
    masses: Logits, weights_of: Callable[[slice], Logits], rng: random.Random
) -> int:
    """Picks a block, then a token in it: a running sum over everything costs several times more."""
    start = MASS_BLOCK * _pick(masses.cumsum(dtype=np.float64), rng)
    weights = weights_of(slice(start, start + MASS_BLOCK))
    return start + _pick(weights.cumsum(dtype=np.float64), rng)
