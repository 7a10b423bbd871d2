"""Who leaves memory, and who gets the cores. Nothing here has state."""

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K")


class Holder(NamedTuple, Generic[K]):
    key: K
    size: int
    # Since when nothing has used it. None while something does.
    idle_since: float | None
    leaving: bool = False


def evictions(holders: Sequence[Holder[K]], room: int) -> list[K] | None:
    """The idle holders that must leave, so that the rest fit in `room`. None if that can't do it.

    The least recently used go first, and none goes whose leaving turns out not to be needed.
    """
    excess = sum(holder.size for holder in holders if not holder.leaving) - room
    idle = [holder for holder in holders if holder.idle_since is not None and not holder.leaving]
    chosen = []
    for holder in sorted(idle, key=lambda holder: holder.idle_since or 0):
        if excess > 0:
            chosen.append(holder)
            excess -= holder.size
    if excess > 0:
        return None
    for holder in chosen[::-1]:
        if excess + holder.size <= 0:
            chosen.remove(holder)
            excess += holder.size
    return [holder.key for holder in chosen]


def thread_share(cores: int, busy: Iterable[int | None]) -> int:
    """For each busy model that has not been given a number of threads, shown as None."""
    given = list(busy)
    return max(1, (cores - sum(filter(None, given))) // max(1, given.count(None)))
