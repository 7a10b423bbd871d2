"""Which replica takes a request, and when a lost one is started again. Nothing here has state."""

from collections.abc import Sequence
from typing import NamedTuple

# Computing this many characters again is taken to cost as much as one more sequence beside it.
_CHARACTERS_A_SEQUENCE = 1024
# However long a prefix is, a popular one must spill over to the other replicas.
MOST_AHEAD = 4
_LONGEST_PAUSE_S = 30


class Offer(NamedTuple):
    """A replica that is serving, as one request finds it."""

    # Sequences that it has been given and has not finished.
    load: int
    slots: int
    # Characters at the start of the prompt that it is thought to have in its cache.
    held: int = 0
    # Higher if it was chosen more recently.
    turn: int = 0


def choose(offers: Sequence[Offer]) -> int:
    """The index of the least loaded, unless one that is a little busier holds more of the prompt.

    No request waits for a slot while the least loaded has one free. Equals take turns.
    """
    least = min(offers, key=lambda offer: (offer.load, -offer.held))

    def is_worth_it(offer: Offer) -> bool:
        if offer.load > least.load and offer.load >= offer.slots and least.load < least.slots:
            return False
        saved = (offer.held - least.held) // _CHARACTERS_A_SEQUENCE
        return offer.load - least.load <= min(saved, MOST_AHEAD)

    worthy = (index for index, offer in enumerate(offers) if is_worth_it(offer))
    return min(worthy, key=lambda i: (-offers[i].held, offers[i].load, offers[i].turn))


def pause_s(failures: int) -> float:
    """Before the next start, after that many losses or failed starts in a row."""
    return 0 if failures <= 1 else min(1 << min(failures - 2, 16), _LONGEST_PAUSE_S)
