"""Gives out the slots, and writes every token when it is due. One timer serves all replies."""

import asyncio
import itertools
import math
from collections import OrderedDict, deque
from heapq import heapify, heappop, heappush
from time import monotonic

from tokenrig.core.events import Timings
from tokenrig.simulator.connection import Connection
from tokenrig.simulator.replies import Content
from tokenrig.simulator.settings import Settings
from tokenrig.simulator.stats import Stats

# Between turns the loop accepts and reads, and a request's clock starts only once it is read.
_WRITES_PER_TURN = 32
_FOLD_EVERY = 2048


class ScheduledReply:
    """One reply, from its arrival until its last token is written."""

    def __init__(
        self,
        scheduler: "TokenScheduler",
        connection: Connection,
        content: Content,
        headers: dict[str, str],
    ) -> None:
        self._scheduler = scheduler
        self.connection, self.content, self.headers = connection, content, headers
        self.arrived = self.admitted = self.first_sent = self.last_sent = self.due = 0.0
        self.over = self.parked = False
        self.frames_left = content.output_tokens if content.streamed else 0
        self.frames = content.frames(connection.frame) if content.streamed else iter(())

    def resume(self) -> None:
        if self.parked:
            self.parked = False
            self._scheduler.schedule(self)

    def abandon(self) -> None:
        self._scheduler.release(self, completed=False)


class TokenScheduler:
    def __init__(self, settings: Settings, stats: Stats) -> None:
        self._ttft, self._gap = settings.ttft_s, settings.gap_s
        self._slots = settings.slots or math.inf
        self._stats = stats
        self._running = 0
        self._last_full = 0.0
        self._waiting: OrderedDict[ScheduledReply, None] = OrderedDict()
        # The gap is the same for all, so next tokens fall due in the order that the last ones did,
        # and a queue keeps them sorted. The heap is for every other deadline.
        self._queue: deque[ScheduledReply] = deque()
        self._heap: list[tuple[float, int, ScheduledReply]] = []
        self._numbers = itertools.count()
        self._timer: asyncio.Handle | None = None
        self._timer_due = math.inf

    def submit(self, reply: ScheduledReply, arrived: float) -> None:
        reply.arrived = arrived
        self._stats.begin(arrived, streamed=reply.content.streamed)
        if reply.content.streamed:
            reply.connection.open_stream(reply.headers, reply.content.opening)
        if self._running < self._slots:
            self._admit(reply, max(arrived, self._last_full))
        else:
            self._waiting[reply] = None

    def release(self, reply: ScheduledReply, *, completed: bool) -> None:
        reply.over = True
        self._stats.end(streamed=reply.content.streamed, completed=completed)
        if reply in self._waiting:
            del self._waiting[reply]
            return
        if self._running == self._slots:
            self._last_full = monotonic()
        self._running -= 1
        if len(self._heap) > 2 * self._running + 64:
            # Clients that left may have deadlines hours away.
            self._heap[:] = [entry for entry in self._heap if not entry[2].over]
            heapify(self._heap)
        if self._waiting:
            self._admit(self._waiting.popitem(last=False)[0], self._last_full)

    def schedule(self, reply: ScheduledReply) -> None:
        heappush(self._heap, (reply.due, next(self._numbers), reply))
        self._wake_at(reply.due)

    def _admit(self, reply: ScheduledReply, now: float) -> None:
        self._running += 1
        reply.admitted, reply.due = now, now + self._ttft
        if not reply.content.streamed:
            reply.due += self._gap * max(reply.content.output_tokens - 1, 0)
        self.schedule(reply)

    def _wake_at(self, due: float) -> None:
        if due >= self._timer_due:
            return
        if self._timer is not None:
            self._timer.cancel()
        # The loop counts whole milliseconds, and would spin through a fraction of one.
        delay = max(math.ceil((due - monotonic()) * 1000), 0) / 1000
        self._timer, self._timer_due = asyncio.get_running_loop().call_later(delay, self._turn), due

    def _turn(self) -> None:
        # No timer is set until the turn is over.
        self._timer, self._timer_due = None, -math.inf
        try:
            self._write_due()
        finally:
            self._timer_due = math.inf
            first = self._heap[0][0] if self._heap else math.inf
            self._wake_at(min(first, self._queue[0].due) if self._queue else first)
        if len(self._stats.late.fresh) >= _FOLD_EVERY:
            self._stats.fold()

    def _write_due(self) -> None:
        queue, heap, gap, stats = self._queue, self._heap, self._gap, self._stats
        lates, gaps = stats.late.fresh, stats.gap.fresh
        for _ in range(_WRITES_PER_TURN):
            now = monotonic()
            if heap and heap[0][0] <= now and not (queue and queue[0].due < heap[0][0]):
                reply = heappop(heap)[2]
            elif queue and queue[0].due <= now:
                reply = queue.popleft()
            else:
                return
            if reply.over:
                continue
            if not reply.frames_left:
                self._finish(reply, now)
                continue
            if reply.connection.stalled:
                reply.parked = True
                stats.stalls += 1
                continue
            if reply.first_sent:
                reply.connection.write(next(reply.frames))
                gaps.append(now - reply.last_sent)
            else:
                reply.connection.write(next(reply.frames))
                reply.first_sent = now
                stats.ttft.fresh.append(now - reply.arrived)
            lates.append(now - reply.due)
            reply.last_sent = stats.last_content = now
            reply.due += gap
            reply.frames_left -= 1
            if not reply.frames_left:
                self._finish(reply, now)
            elif queue and reply.due < queue[-1].due:
                self.schedule(reply)
            else:
                queue.append(reply)

    def _finish(self, reply: ScheduledReply, now: float) -> None:
        first = reply.first_sent or reply.admitted + self._ttft
        spans = (reply.admitted - reply.arrived, first - reply.admitted, now - first)
        ending = reply.content.ending(Timings(*(round(span * 1000, 3) for span in spans)))
        self._stats.last_content = now
        self.release(reply, completed=True)
        if reply.content.streamed:
            reply.connection.close_stream(ending)
        else:
            reply.connection.answer(200, ending, reply.headers)
