"""Gives decoding sequences the guesses that are worth checking."""

from tokenrig.backends.backend import MOST_GUESSES, Backend
from tokenrig.inference import spec_decode_speculation
from tokenrig.inference.kv_cache import PrefixCache
from tokenrig.inference.ngram_proposer import Guess, Guesser
from tokenrig.inference.sequence import Sequence

Guesses = dict[Sequence, list[int]]


class Drafter:
    def __init__(self, backend: Backend, cache: PrefixCache, batch_tokens: int) -> None:
        assert backend.rewinds, "a wrong guess must be taken back"
        self._backend, self._cache, self._batch_tokens = backend, cache, batch_tokens

    def draft(self, sequences: list[Sequence]) -> Guesses:
        """For a pass of these sequences alone. Guesses take only cells that nobody runs in."""
        backend, count = self._backend, len(sequences)
        least = spec_decode_speculation.least_chance(count, backend.cost)
        guesses = [_guess(sequence, least) for sequence in sequences]
        if not any(guess.tokens for guess in guesses):
            return {}
        spare = min(MOST_GUESSES, self._batch_tokens - count)
        chances = [guess.chances for guess in guesses]
        # A backend that is slow to mix decodes with prompts is as slow with uneven guesses.
        counts = spec_decode_speculation.allot(
            chances, backend.cost, spare, evenly=not backend.mixes
        )
        if not self._cache.make_room(count + sum(counts)):
            return {}
        allotted = zip(sequences, guesses, counts, strict=True)
        return {sequence: guess.tokens[:taken] for sequence, guess, taken in allotted}


def _guess(sequence: Sequence, least_chance: float) -> Guess:
    if not sequence.may_guess:
        return Guess([], [])
    if sequence.guesser is None:
        sequence.guesser = Guesser(len(sequence.tokens))
    # The pass gives one token more than it has guesses.
    left = sequence.output.limit - sequence.output.count - 1
    return sequence.guesser.guess(
        sequence.tokens, min(spec_decode_speculation.MOST_EACH, left), least_chance
    )
