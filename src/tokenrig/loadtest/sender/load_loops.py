"""Decides when requests are sent, and builds the load of each stage.

A closed loop has a fixed number of users, who each wait for a reply before sending again. An open
loop follows a schedule of arrivals, which comes from a rate or from a trace.
"""

import asyncio
import contextlib
import math
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, count, islice, takewhile
from time import monotonic, monotonic_ns
from typing import NamedTuple

import msgspec

from tokenrig.loadtest.exchange import SECOND
from tokenrig.loadtest.result import Arrival, Settings
from tokenrig.loadtest.sender.messages import Prepare, Setup, Share
from tokenrig.loadtest.sender.refusals import pause_after
from tokenrig.loadtest.sender.sender import Sender
from tokenrig.loadtest.workload.bodies import Bodies
from tokenrig.loadtest.workload.conversation import Conversation, ConversationQueue, RowSource
from tokenrig.loadtest.workload.dataset_cache import DatasetCache
from tokenrig.loadtest.workload.synthetic import SyntheticPrompts

# How many requests to build in advance for each user.
_AHEAD_PER_USER = 4

_AHEAD = 2048
# Spare connections are kept for as many requests as arrive in this time, which is about how long
# opening one takes.
_OPENING_S = 0.1
_MOST_SPARE = 512
# A loop that is behind schedule yields after starting this many requests, so that replies are read.
_AT_ONCE = 64
_LONG_BYTES = 2**13
# A tester that has fallen behind gives up this long after the level should have ended.
_GRACE = SECOND


class Length(NamedTuple):
    """One sender's share of a stage's length. With no limit, it goes on until nothing is left."""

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


class ClosedLoop:
    def __init__(
        self,
        share: Share,
        length: Length,
        supply: ConversationQueue,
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
        self._supply.prepare(
            min(_AHEAD_PER_USER * len(self._users), self._length.requests or 2**62)
        )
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
            # Free the large body now, since the next reply may take a long time.
            del exchange

    async def _wait(self, seconds: float) -> bool:
        """Pauses a user, and returns whether it may send again. No wait outlasts the level."""
        if monotonic() + seconds >= self._deadline:
            return False
        with contextlib.suppress(TimeoutError):
            # The loop's timers count whole milliseconds, and may fire up to one early.
            async with asyncio.timeout(seconds + 0.002):
                await self._over.wait()
        return True


class OpenLoop:
    def __init__(
        self,
        times_s: Iterator[float],
        length: Length,
        supply: ConversationQueue,
        thinking: Thinking,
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
                # Sleep in steps, so that a run with no tokens left doesn't wait out a long gap.
                while _has_tokens(sender) and (now := monotonic_ns()) < due:
                    await sleep_until(min(due, now + SECOND))
                if not _has_tokens(sender) or monotonic_ns() > deadline + _GRACE:
                    return
                turns = int(min(talk.turns, self._left))
                self._left -= turns
                users.create_task(self._user(sender, talk, turns, due, deadline))
                # Let a long request be sent before the next is built, which may take a while too.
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


def arrivals(
    rate: float, arrival: Arrival, burstiness: float | None, ramp_s: float | None, seed: str
) -> Iterator[float]:
    """Yields arrival times in seconds, from 0. In a ramp, the rate rises linearly from zero."""
    if arrival == "constant":
        # Summing gaps would accumulate rounding errors, and fit one request too many into a level.
        times = (place / rate for place in count())
    else:
        chance, shape = random.Random(seed), burstiness or 1
        gaps = (chance.gammavariate(shape, 1 / (shape * rate)) for _ in count())
        times = (time for time in accumulate(gaps, initial=0.0))
    return (_ramped(time, ramp_s) for time in times) if ramp_s else times


def _ramped(time_s: float, ramp_s: float) -> float:
    # A ramp holds as many requests as half its time would at the full rate.
    return math.sqrt(2 * ramp_s * time_s) if time_s < ramp_s / 2 else time_s + ramp_s / 2


def make_load(
    setup: Setup, stage: Prepare, open_dataset_cache: Callable[[], DatasetCache]
) -> ClosedLoop | OpenLoop:
    settings, share = msgspec.json.decode(stage.settings, type=Settings), stage.share
    # A warm-up doesn't replay the trace, whose prompts would then be cached before they are
    # measured.
    replay = settings.trace is not None and not stage.warmup
    dataset_cache = open_dataset_cache() if replay or settings.dataset else None
    synthetic = SyntheticPrompts(setup.words, settings.seed, stage.most_levels)
    script = RowSource(
        settings, synthetic, dataset_cache, stage.level, stage.first_place, stage.first_row
    )
    supply = ConversationQueue(
        script, Bodies(settings, setup.route.address, stage.quirks), share.numbers()
    )
    seed = f"{settings.seed}/{stage.level}/{stage.warmup}"
    thinking = Thinking(settings.think_time_s, f"{seed}/{share.sender}")
    if stage.warmup:
        length, ramp_s = Length(share.of(settings.warmup)), None
    else:
        requests = None if settings.requests is None else share.of(settings.requests)
        length = Length(requests, settings.requests_per_user, settings.duration_s)
        ramp_s = settings.ramp_s
    _, rate = settings.loads()[stage.level]
    if rate and settings.arrival:
        times = arrivals(rate, settings.arrival, settings.burstiness, ramp_s, seed)
    elif replay and dataset_cache:
        times = (time / (settings.trace_speed or 1) for time in dataset_cache.times_s)
    else:
        return ClosedLoop(share, length, supply, thinking, ramp_s, settings.timeout_s)
    # Every sender computes the whole schedule and takes its share, so that the combined arrivals
    # have the right distribution.
    return OpenLoop(islice(times, share.sender, None, share.senders), length, supply, thinking)
