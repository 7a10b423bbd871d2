"""Rebuilds a run's missing digests in the background, when a page needs them.

A digest is a cached summary of a level (see `loadtest/metrics/digests.py`). It is missing if the
tester died before writing it, if the database refused it, or if the digest's format has changed.
Rebuilding reads every chunk, so it is done on demand and not in a migration.
"""

import asyncio
import contextlib
import logging
import threading
import time

from tokenrig.console.runs.export_worker import ExportTask, ExportWorker
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.result import Result

log = logging.getLogger("tokenrig")

# Up to this many chunks are read inline, which is quicker than starting a process. Reading a
# request costs as much as a few dozen chunks.
_FEW_CHUNKS = 100_000
_CHUNKS_A_REQUEST = 40
_RETRY_S = 60


class DigestBackfill:
    """Rebuilds one run at a time, and each only once however many users ask."""

    def __init__(self, digests: Digests) -> None:
        self._digests = digests
        self._lock, self._turn = threading.Lock(), threading.Lock()
        # When each run's last rebuild ended. None while one is waiting or in progress.
        self._ended_at: dict[str, float | None] = {}

    def pending(self, result: Result) -> list[int]:
        """Returns the levels to show without digests for now, and starts rebuilding them."""
        missing = self._digests.missing(result)
        levels = [result.levels[index] for index in missing]
        cost = sum((x.chunks or 0) + _CHUNKS_A_REQUEST * x.requests.total for x in levels)
        if cost <= _FEW_CHUNKS:
            return []
        # While a run is going, its tester writes each digest just after the level's metrics.
        if result.has_ended:
            self._begin(result.id)
        return missing

    def has_failed(self, result: Result) -> bool:
        """For a run that has pending levels: whether a rebuild has ended without filling them."""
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
    with contextlib.closing(ExportWorker(ExportTask(run_id, "digests"))) as worker:
        await worker.accepted()
        async for _ in worker.pieces():
            pass
