"""Speculative decoding: which sequences get guessed tokens, and how many a pass checks.

The cost is modelled and not timed, so that a request which runs alone is always cut into the same
passes, and so is rounded in the same way.
"""

from tokenrig.backends.backend import MOST_GUESSES, Backend, Cost
from tokenrig.inference.kv_cache import PrefixCache
from tokenrig.inference.ngram_proposer import Guess, NgramProposer
from tokenrig.inference.sequence import Sequence

MOST_EACH = 15
# What the model of cost leaves out, such as attention, is not worth a smaller gain.
_MARGIN = 1.05

Guesses = dict[Sequence, list[int]]


def least_chance(sequences: int, cost: Cost) -> float:
    """Below this, a guess yields less for its cost than the pass does without it."""
    return sequences / cost.of(sequences)


def allot(chances: list[list[float]], cost: Cost, spare: int, *, evenly: bool) -> list[int]:
    """How many of each sequence's guesses give the most tokens for the time.

    The pass has room for `spare` guesses. Each sequence's chances must not rise. With `evenly`,
    all sequences get the same number.
    """
    everyone = range(len(chances))
    offers: list[tuple[float, list[int] | range]]
    if evenly:
        offers = [(sum(place), everyone) for place in zip(*chances, strict=False)]
    else:
        offers = [(chance, [owner]) for owner in everyone for chance in chances[owner]]
        offers.sort(key=lambda offer: -offer[0])
    counts = [0] * len(chances)
    best, checked, expected = counts.copy(), len(chances), float(len(chances))
    best_rate = _MARGIN * expected / cost.of(checked)
    for gain, owners in offers:
        checked, expected = checked + len(owners), expected + gain
        if checked > len(chances) + spare:
            break
        for owner in owners:
            counts[owner] += 1
        if (rate := expected / cost.of(checked)) > best_rate:
            best, best_rate = counts.copy(), rate
    return best


class SpecDecoder:
    def __init__(self, backend: Backend, cache: PrefixCache, batch_tokens: int) -> None:
        assert backend.rewinds, "a wrong guess must be taken back"
        self._backend, self._cache, self._batch_tokens = backend, cache, batch_tokens

    def draft(self, sequences: list[Sequence]) -> Guesses:
        """For a pass of these sequences alone. Guesses take only cells that nobody runs in."""
        backend, count = self._backend, len(sequences)
        least = least_chance(count, backend.cost)
        guesses = [_guess(sequence, least) for sequence in sequences]
        if not any(guess.tokens for guess in guesses):
            return {}
        spare = min(MOST_GUESSES, self._batch_tokens - count)
        chances = [guess.chances for guess in guesses]
        # A backend that is slow to mix decodes with prompts is as slow with uneven guesses.
        counts = allot(chances, backend.cost, spare, evenly=not backend.mixes)
        if not self._cache.make_room(count + sum(counts)):
            return {}
        allotted = zip(sequences, guesses, counts, strict=True)
        return {sequence: guess.tokens[:taken] for sequence, guess, taken in allotted}


def _guess(sequence: Sequence, least_chance: float) -> Guess:
    if not sequence.may_guess:
        return Guess([], [])
    if sequence.proposer is None:
        sequence.proposer = NgramProposer(len(sequence.tokens))
    # The pass gives one token more than it has guesses.
    left = sequence.output.limit - sequence.output.count - 1
    return sequence.proposer.guess(sequence.tokens, min(MOST_EACH, left), least_chance)
