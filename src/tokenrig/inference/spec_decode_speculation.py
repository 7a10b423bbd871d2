"""How many guessed tokens a pass should check.

The cost is modelled and not timed, so that a request which runs alone is always cut into the same
passes, and so is rounded in the same way.
"""

from collections.abc import Sequence

from tokenrig.backends.backend import Cost

MOST_EACH = 15
# What the model of cost leaves out, such as attention, is not worth a smaller gain.
_MARGIN = 1.05


def least_chance(sequences: int, cost: Cost) -> float:
    """Below this, a guess yields less for its cost than the pass does without it."""
    return sequences / cost.of(sequences)


def allot(chances: Sequence[Sequence[float]], cost: Cost, spare: int, *, evenly: bool) -> list[int]:
    """How many of each sequence's guesses give the most tokens for the time.

    The pass has room for `spare` guesses. Each sequence's chances must not rise. With `evenly`,
    all sequences get the same number.
    """
    everyone = range(len(chances))
    offers: list[tuple[float, Sequence[int]]]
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
