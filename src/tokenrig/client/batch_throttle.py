"""How many of a batch's requests may be open, and when. It follows what 429s say."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tokenrig.core.errors import TokenrigError

T = TypeVar("T")

_TRIES = 12
_FIRST_PAUSE_S = 0.25
_LONGEST_OWN_PAUSE_S = 60
# A longer wait, or as long of nothing but 429s, is a quota for the day: the caller should know.
_LONGEST_PAUSE_S = 600


def is_spent(error: TokenrigError) -> bool:
    """Whether it is a 429 that no short wait will mend."""
    long = (error.retry_after or 0) > _LONGEST_PAUSE_S
    return error.status == 429 and (long or "insufficient_quota" in (error.code, error.kind))


class Throttle:
    """A 429 pauses everyone and halves the limit. Each round of successes raises it by one."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._limit = float(most)
        self._open = 0
        self._room = asyncio.Event()
        self._paused_until = 0.0
        self._pause = _FIRST_PAUSE_S
        # Requests that went out together are refused together, and count as one refusal.
        self._round = 0
        self._refused_since: float | None = None
        self.stopped_by: TokenrigError | None = None

    def stop(self, cause: TokenrigError) -> None:
        """What is open goes on. All that waits, or comes later, fails with the first cause."""
        self.stopped_by = self.stopped_by or cause
        self._room.set()

    async def send(self, attempt: Callable[[], Awaitable[T]]) -> T:
        for _ in range(_TRIES - 1):
            try:
                return await self._try(attempt)
            except TokenrigError as error:
                if error.status != 429 or self.stopped_by:
                    raise
        return await self._try(attempt)

    async def _try(self, attempt: Callable[[], Awaitable[T]]) -> T:
        await self._turn()
        self._open += 1
        sent_in = self._round
        try:
            result = await attempt()
        except TokenrigError as error:
            if error.status == 429:
                self._refused(sent_in, error)
            raise
        finally:
            self._open -= 1
            self._room.set()
        self._limit = min(self._most, self._limit + 1 / self._limit)
        self._pause, self._refused_since = _FIRST_PAUSE_S, None
        return result

    async def _turn(self) -> None:
        while self.stopped_by is None:
            wait = self._paused_until - time.monotonic()
            if wait <= 0 and self._open < int(self._limit):
                return
            self._room.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait if wait > 0 else None):
                    await self._room.wait()
        raise self.stopped_by

    def _refused(self, sent_in: int, error: TokenrigError) -> None:
        now, pause = time.monotonic(), error.retry_after or 0
        self._refused_since = self._refused_since or now
        if is_spent(error) or now - self._refused_since > _LONGEST_PAUSE_S:
            self.stop(error)
        if sent_in == self._round:
            self._round += 1
            self._limit = max(1, self._limit / 2)
            pause = pause or self._pause
            self._pause = min(2 * self._pause, _LONGEST_OWN_PAUSE_S)
        self._paused_until = max(self._paused_until, now + pause)
