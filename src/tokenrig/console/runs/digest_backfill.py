"""Makes the digests that a run lacks, because an older version stored it or its tester died."""

import asyncio
import contextlib
import logging
import threading
import time

from tokenrig.console.runs.export_worker import ExportTask, Worker
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.result import Result

log = logging.getLogger("tokenrig")

# Up to this many chunks take less time to read than a process does to start. A request costs as
# much as a few dozen.
_FEW_CHUNKS = 100_000
_CHUNKS_A_REQUEST = 40
_RETRY_S = 60


class Backfill:
    """One run at a time, however many people ask."""

    def __init__(self, digests: Digests) -> None:
        self._digests = digests
        self._lock, self._turn = threading.Lock(), threading.Lock()
        # None while it waits or works.
        self._ended_at: dict[str, float | None] = {}

    def pending(self, result: Result) -> list[int]:
        """The levels to show without their digests for now. Asking begins the work."""
        missing = self._digests.missing(result)
        levels = [result.levels[index] for index in missing]
        cost = sum((x.chunks or 0) + _CHUNKS_A_REQUEST * x.requests.total for x in levels)
        if cost <= _FEW_CHUNKS:
            return []
        # A tester writes its own, a moment after the level's figures.
        if result.has_ended:
            self._begin(result.id)
        return missing

    def has_failed(self, result: Result) -> bool:
        """Of a run with levels pending."""
        return self._ended_at.get(result.id) is not None

    def _begin(self, run_id: str) -> None:
        with self._lock:
            ended_at = self._ended_at.get(run_id, -_RETRY_S)
            if ended_at is not None and time.monotonic() - ended_at >= _RETRY_S:
                self._ended_at[run_id] = None
                threading.Thread(target=self._fill, args=[run_id], daemon=True).start()

    def _fill(self, run_id: str) -> None:
        try:
            with self._turn:
                asyncio.run(_make_digests(run_id))
        except (TokenrigError, OSError) as error:
            log.warning("The charts of run %s could not be prepared. %s", run_id, error)
        finally:
            self._ended_at[run_id] = time.monotonic()


async def _make_digests(run_id: str) -> None:
    with contextlib.closing(Worker(ExportTask(run_id, "digests"))) as worker:
        await worker.accepted()
        async for _ in worker.pieces():
            pass
