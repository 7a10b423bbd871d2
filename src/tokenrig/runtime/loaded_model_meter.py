"""A model's output tokens as they come, for those who watch it work."""

import time
from collections import deque
from collections.abc import Callable

_SECONDS_KEPT = 60
# The rate is over this many whole seconds, and the one that has begun.
_SECONDS_AVERAGED = 2


class Meter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = 0
        self._clock = clock
        # For each recent second that had tokens: the total before it.
        self._marks: deque[tuple[int, int]] = deque(maxlen=_SECONDS_KEPT + 1)
        self._second_ends = float("-inf")

    def add(self, tokens: int) -> None:
        """Runs for every chunk that the server passes on."""
        if (now := self._clock()) >= self._second_ends:
            self._marks.append((int(now), self.total))
            self._second_ends = int(now) + 1
        self.total += tokens

    def per_second(self) -> float:
        now = self._clock()
        since = int(now) - _SECONDS_AVERAGED
        return (self.total - self._before(since)) / (now - since)

    def last_minute(self) -> list[int]:
        """The tokens of each whole second, oldest first."""
        now = int(self._clock())
        seconds = range(now - _SECONDS_KEPT, now)
        return [self._before(second + 1) - self._before(second) for second in seconds]

    def _before(self, second: int) -> int:
        return next((total for marked, total in self._marks if marked >= second), self.total)
