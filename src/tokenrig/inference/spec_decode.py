"""Speculative decoding: decides how many draft tokens each sequence gets in a forward pass.

The cost of a pass comes from a formula, and not from timing. So a request that runs alone is always
split into the same passes, and its logits are always rounded in the same way.
"""

from tokenrig.backends.backend import MAX_DRAFT_TOKENS, Backend, Cost
from tokenrig.inference.kv_cache import PrefixCache
from tokenrig.inference.ngram_proposer import Draft, NgramProposer
from tokenrig.inference.sequence import Sequence

MAX_DRAFT_PER_SEQ = 15
# The least speed-up that is worth drafting for, since the formula leaves out costs such as
# attention.
_MARGIN = 1.05

Drafts = dict[Sequence, list[int]]


def least_chance(sequences: int, cost: Cost) -> float:
    """Returns the chance of acceptance below which a draft token costs more than it gains."""
    return sequences / cost.of(sequences)


def allot(chances: list[list[float]], cost: Cost, spare: int, *, evenly: bool) -> list[int]:
    """How many of each sequence's drafts give the most tokens for the time.

    The pass has room for `spare` drafts. Each sequence's chances must not rise. With `evenly`,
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
        assert backend.rewinds, "rejected draft tokens must be removed from the cache"
        self._backend, self._cache, self._batch_tokens = backend, cache, batch_tokens

    def draft(self, sequences: list[Sequence]) -> Drafts:
        """Proposes drafts for a decode-only pass. They never cause a preemption."""
        backend, count = self._backend, len(sequences)
        least = least_chance(count, backend.cost)
        drafts = [_propose(sequence, least) for sequence in sequences]
        if not any(draft.tokens for draft in drafts):
            return {}
        spare = min(MAX_DRAFT_TOKENS, self._batch_tokens - count)
        chances = [draft.chances for draft in drafts]
        # A backend that is slow to mix decodes with prompts is as slow with uneven drafts.
        counts = allot(chances, backend.cost, spare, evenly=not backend.mixes)
        if not self._cache.make_room(count + sum(counts)):
            return {}
        allotted = zip(sequences, drafts, counts, strict=True)
        return {sequence: draft.tokens[:taken] for sequence, draft, taken in allotted}


def _propose(sequence: Sequence, least_chance: float) -> Draft:
    if not sequence.may_draft:
        return Draft([], [])
    if sequence.proposer is None:
        sequence.proposer = NgramProposer(len(sequence.tokens))
    # The pass gives one token more than it has drafts.
    left = sequence.output.limit - sequence.output.count - 1
    return sequence.proposer.propose(sequence.tokens, min(MAX_DRAFT_PER_SEQ, left), least_chance)
