"""Users who arrive on a schedule, however slow the server is."""

import asyncio
import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from time import monotonic_ns

from tokenrig.loadtest.exchange import SECOND
from tokenrig.loadtest.sender.load_loops_pace import Length, Thinking, sleep_until
from tokenrig.loadtest.sender.sender import Sender
from tokenrig.loadtest.workload.conversation import Conversation, Supply

_AHEAD = 2048
# Connections are kept ready for as many requests as come in about the time of opening one.
_OPENING_S = 0.1
_MOST_SPARE = 512
# When late, it lets replies be read after starting this many.
_AT_ONCE = 64
_LONG_BYTES = 2**13
# A tester that has fallen behind gives up this long after the level should have ended.
_GRACE = SECOND


class OpenLoop:
    def __init__(
        self, times_s: Iterator[float], length: Length, supply: Supply, thinking: Thinking
    ) -> None:
        self._duration_s = length.duration_s or math.inf
        self._times_s: Iterator[float] = islice(
            takewhile(lambda time: time < self._duration_s, times_s), length.requests
        )
        self._left = math.inf if length.requests is None else length.requests
        self._supply, self._thinking = supply, thinking

    async def prepare(self, sender: Sender) -> None:
        early = list(islice(self._times_s, _AHEAD))
        self._times_s = chain(early, self._times_s)
        self._supply.prepare(len(early))
        crowds = (bisect_right(early, time + _OPENING_S) - i for i, time in enumerate(early))
        await sender.pool.fill(min(max(crowds, default=-1) + 1, _MOST_SPARE), keep_up=True)

    async def drive(self, sender: Sender, start: int) -> None:
        deadline = start + self._duration_s * SECOND
        async with asyncio.TaskGroup() as users:
            for place, time_s in enumerate(self._times_s, 1):
                if not self._left:
                    return
                talk, due = self._supply.take(), start + round(time_s * SECOND)
                if place % _AT_ONCE == 0:
                    await asyncio.sleep(0)
                # In steps, so that a run with no tokens left doesn't wait out a long gap.
                while _has_tokens(sender) and (now := monotonic_ns()) < due:
                    await sleep_until(min(due, now + SECOND))
                if not _has_tokens(sender) or monotonic_ns() > deadline + _GRACE:
                    return
                turns = int(min(talk.turns, self._left))
                self._left -= turns
                users.create_task(self._user(sender, talk, turns, due, deadline))
                # A long one goes before the next is made, which may take a while too.
                if len(talk.body) > _LONG_BYTES:
                    await asyncio.sleep(0)

    async def _user(
        self, sender: Sender, talk: Conversation, turns: int, due: int, deadline: float
    ) -> None:
        while exchange := await sender.send(talk, talk.index, due):
            turns -= 1
            due = exchange.ended + round(self._thinking.seconds() * SECOND)
            if not (turns and due < deadline and talk.go_on(exchange)):
                return
            await sleep_until(due)


def _has_tokens(sender: Sender) -> bool:
    return not (sender.budget and sender.budget.ran_out)
