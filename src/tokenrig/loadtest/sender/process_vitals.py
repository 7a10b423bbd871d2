"""How the sender itself fared while it measured."""

import asyncio
import gc
import time
from array import array

from tokenrig.loadtest.exchange import MS, SECOND

# A tick takes a core from the server under test for a moment, so they are few.
_TICK = 20 * MS
_SHORTEST_CPU_SAMPLE_S = 0.5
_MOST_UNCOLLECTED = 200_000


class Vitals:
    """Use it around the sending. The garbage collector, whose pauses would be timed, is off."""

    def __init__(self) -> None:
        # How late the loop was for each tick: what a chunk that came then would have waited.
        self.lags_ms = array("d")
        self.cpu_share: float | None = None

    def __enter__(self) -> None:
        self._collecting = gc.isenabled()
        gc.disable()
        self._loop = asyncio.get_running_loop()
        self._cpu, self._began = time.thread_time(), time.monotonic_ns()
        self._due = self._began + _TICK
        self._tick()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        wall_s = (self._note_lag() - self._began) / SECOND
        if wall_s >= _SHORTEST_CPU_SAMPLE_S:
            self.cpu_share = round((time.thread_time() - self._cpu) / wall_s, 4)
        if self._collecting:
            gc.enable()

    def _tick(self) -> None:
        now = self._note_lag()
        # Failed connections leave cycles behind, which a long level must not gather for ever.
        if gc.get_count()[0] > _MOST_UNCOLLECTED:
            gc.collect(0)
        self._timer = self._loop.call_later(max(self._due - now, MS) / SECOND, self._tick)

    def _note_lag(self) -> int:
        now = time.monotonic_ns()
        # A long stall counts once for each tick that it swallowed. Timers may be 1 ms early.
        while self._due <= now + MS:
            self.lags_ms.append(max(0, now - self._due) / MS)
            self._due += _TICK
        return now
