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


class Job:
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
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        # The gap is the same for all, so next tokens fall due in the order that the last ones did,
        # and a queue keeps them sorted. The heap is for every other deadline.
        self._queue: deque[Job] = deque()
        self._heap: list[tuple[float, int, Job]] = []
        self._numbers = itertools.count()
        self._timer: asyncio.Handle | None = None
        self._timer_due = math.inf

    def submit(self, job: Job, arrived: float) -> None:
        job.arrived = arrived
        self._stats.begin(arrived, streamed=job.content.streamed)
        if job.content.streamed:
            job.connection.open_stream(job.headers, job.content.opening)
        if self._running < self._slots:
            self._admit(job, max(arrived, self._last_full))
        else:
            self._waiting[job] = None

    def release(self, job: Job, *, completed: bool) -> None:
        job.over = True
        self._stats.end(streamed=job.content.streamed, completed=completed)
        if job in self._waiting:
            del self._waiting[job]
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

    def schedule(self, job: Job) -> None:
        heappush(self._heap, (job.due, next(self._numbers), job))
        self._wake_at(job.due)

    def _admit(self, job: Job, now: float) -> None:
        self._running += 1
        job.admitted, job.due = now, now + self._ttft
        if not job.content.streamed:
            job.due += self._gap * max(job.content.output_tokens - 1, 0)
        self.schedule(job)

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
                job = heappop(heap)[2]
            elif queue and queue[0].due <= now:
                job = queue.popleft()
            else:
                return
            if job.over:
                continue
            if not job.frames_left:
                self._finish(job, now)
                continue
            if job.connection.stalled:
                job.parked = True
                stats.stalls += 1
                continue
            if job.first_sent:
                job.connection.write(next(job.frames))
                gaps.append(now - job.last_sent)
            else:
                job.connection.write(next(job.frames))
                job.first_sent = now
                stats.ttft.fresh.append(now - job.arrived)
            lates.append(now - job.due)
            job.last_sent = stats.last_content = now
            job.due += gap
            job.frames_left -= 1
            if not job.frames_left:
                self._finish(job, now)
            elif queue and job.due < queue[-1].due:
                self.schedule(job)
            else:
                queue.append(job)

    def _finish(self, job: Job, now: float) -> None:
        first = job.first_sent or job.admitted + self._ttft
        spans = (job.admitted - job.arrived, first - job.admitted, now - first)
        ending = job.content.ending(Timings(*(round(span * 1000, 3) for span in spans)))
        self._stats.last_content = now
        self.release(job, completed=True)
        if job.content.streamed:
            job.connection.close_stream(ending)
        else:
            job.connection.answer(200, ending, job.headers)
