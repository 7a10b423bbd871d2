"""What closed and open loops have in common: how long they go on, and how their users pause."""

import asyncio
import random
from time import monotonic_ns
from typing import NamedTuple

from tokenrig.loadtest.exchange import SECOND


class Length(NamedTuple):
    """One sender's. With none set, it goes on for as long as it has something to send."""

    requests: int | None = None
    requests_per_user: int | None = None
    duration_s: float | None = None


class Thinking:
    def __init__(self, range_s: tuple[float, float] | None, seed: str) -> None:
        self._range_s = range_s or (0, 0)
        self._chance = random.Random(seed)

    def seconds(self) -> float:
        return self._chance.uniform(*self._range_s)


async def sleep_until(time: int) -> None:
    # The loop's timers count whole milliseconds, and may fire up to one early.
    while (left := time - monotonic_ns()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(max(left / SECOND, 0.001))
