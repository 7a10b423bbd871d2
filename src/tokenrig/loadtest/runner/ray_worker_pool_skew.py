"""How far another machine's monotonic clock is from ours, by asking it the time."""

import math

_ROUNDS = 8


class Skew:
    """An answer was made during its round trip, so the quickest trip's middle is the best guess."""

    def __init__(self) -> None:
        # What to add to our time to get theirs, and the trip, half of which bounds its error.
        self.ahead = 0
        self.round_trip: float = math.inf
        self._rounds = 0

    @property
    def is_known(self) -> bool:
        return self._rounds >= _ROUNDS

    def add(self, asked: int, their_time: int, answered: int) -> None:
        self._rounds += 1
        if answered - asked < self.round_trip:
            self.round_trip = answered - asked
            self.ahead = their_time - (asked + answered) // 2
