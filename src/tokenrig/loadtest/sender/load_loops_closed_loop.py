"""A fixed number of users, each sending its next request when its last has ended."""

import asyncio
import contextlib
import math
from time import monotonic

from tokenrig.loadtest.exchange import SECOND
from tokenrig.loadtest.sender.load_loops_pace import Length, Thinking
from tokenrig.loadtest.sender.messages import Share
from tokenrig.loadtest.sender.refusals import pause_after
from tokenrig.loadtest.sender.sender import Sender
from tokenrig.loadtest.workload.conversation import Supply

# How many requests to make ahead for each user.
_AHEAD = 4


class ClosedLoop:
    def __init__(
        self,
        share: Share,
        length: Length,
        supply: Supply,
        thinking: Thinking,
        ramp_s: float | None,
        longest_pause_s: float,
    ) -> None:
        self._users = share.own_seats[: length.requests]
        self._joining_s = (ramp_s or 0) / share.seats
        self._length, self._supply, self._thinking = length, supply, thinking
        self._longest_pause_s = longest_pause_s
        self._sent = 0
        self._deadline = math.inf
        self._over = asyncio.Event()

    async def prepare(self, sender: Sender) -> None:
        self._supply.prepare(min(_AHEAD * len(self._users), self._length.requests or 2**62))
        # In a ramp, a connection opened now could be dropped for idleness before its user came.
        await sender.pool.fill(len(self._users[: 1 if self._joining_s else None]), keep_up=False)

    async def drive(self, sender: Sender, start: int) -> None:
        self._deadline = start / SECOND + (self._length.duration_s or math.inf)
        async with asyncio.TaskGroup() as users:
            for user in self._users:
                users.create_task(self._user(sender, user))

    async def _user(self, sender: Sender, user: int) -> None:
        left = self._length.requests_per_user or math.inf
        talk, first, pause_s = None, True, user * self._joining_s
        while left and (not pause_s or await self._wait(pause_s)):
            await sender.trial.hold()
            # Every user sends one request, however short the duration.
            if self._over.is_set() or (not first and monotonic() >= self._deadline):
                return
            self._sent += 1
            if self._sent == self._length.requests:
                self._over.set()
            talk = talk or self._supply.take()
            exchange = await sender.send(talk, user)
            if exchange is None:
                return
            left, first = left - 1, False
            talk = talk if left and talk.go_on(exchange) else None
            asked_s = min(pause_after(exchange), self._longest_pause_s)
            if exchange.status == 429:
                until = exchange.ended + round(asked_s * SECOND)
                sender.paused_until = max(sender.paused_until, until)
            pause_s = max(asked_s, self._thinking.seconds())
            # Its body is large, and the next reply may be long in coming.
            del exchange

    async def _wait(self, seconds: float) -> bool:
        """Whether there may be more to send afterwards. Nobody waits past the level's end."""
        if monotonic() + seconds >= self._deadline:
            return False
        with contextlib.suppress(TimeoutError):
            # The loop's timers count whole milliseconds, and may fire up to one early.
            async with asyncio.timeout(seconds + 0.002):
                await self._over.wait()
        return True
