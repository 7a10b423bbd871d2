"""A fixed number of users, each sending its next request when its last has ended."""

import asyncio
import contextlib
import math
from time import monotonic

from tokenrig.loadtest.plan import Length
from tokenrig.loadtest.refusals import pause_after
from tokenrig.loadtest.sender import Sender
from tokenrig.loadtest.workload import Supply

# How many requests to make ahead for each user of a timed level.
_AHEAD = 16


class ClosedLoop:
    def __init__(self, users: int, length: Length, supply: Supply, longest_pause_s: float) -> None:
        self._total = length.total(users)
        self._users = min(users, self._total or users)
        self._length = length
        self._supply = supply
        self._longest_pause_s = longest_pause_s
        self._sent = 0
        self._deadline = math.inf
        self._all_sent = asyncio.Event()

    async def prepare(self, sender: Sender) -> None:
        self._supply.prepare(self._total or _AHEAD * self._users)
        await sender.connect(self._users)

    async def drive(self, sender: Sender) -> None:
        self._deadline = monotonic() + (self._length.duration_s or math.inf)
        async with asyncio.TaskGroup() as users:
            for _ in range(self._users):
                users.create_task(self._user(sender))

    async def _user(self, sender: Sender) -> None:
        left = self._length.requests_per_user or math.inf
        while await sender.may_go_on() and self._claim():
            pause_s = pause_after(await sender.send(self._supply.take()))
            left -= 1
            if not left or (pause_s and not await self._wait(pause_s)):
                return

    def _claim(self) -> bool:
        # Every user sends one request, however short the duration.
        late = self._sent >= self._users and monotonic() >= self._deadline
        if late or self._all_sent.is_set():
            return False
        self._sent += 1
        if self._sent == self._total:
            self._all_sent.set()
        return True

    async def _wait(self, seconds: float) -> bool:
        """Whether there may be more to send afterwards. Nobody waits past the level's end."""
        seconds = min(seconds, self._longest_pause_s)
        if monotonic() + seconds >= self._deadline:
            return False
        with contextlib.suppress(TimeoutError):
            # The loop's timers count whole milliseconds, and may fire up to one early.
            async with asyncio.timeout(seconds + 0.002):
                await self._all_sent.wait()
        return True
