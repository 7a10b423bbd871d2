"""Moves requests from the spool to the store, each exactly once.

This also has the background thread that does so during a stage, the running totals for progress
displays, and the retries while the database is unavailable.
"""

import contextlib
import logging
import os
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from tokenrig.loadtest.exchange import SECOND
from tokenrig.loadtest.recording.measurement import RequestMeasurer
from tokenrig.loadtest.recording.spool import (
    SEGMENT_BYTES,
    Cursor,
    discard_before,
    read_spool,
    segments,
)
from tokenrig.store.database import StoreBusy, StoreUnavailable
from tokenrig.store.records import CANCELLED, OK, Record
from tokenrig.store.requests import RequestKey
from tokenrig.store.runs import RunStore

log = logging.getLogger("tokenrig")

_RETRY_PAUSE_S = 0.2

# A transaction keeps other runs from writing, so each is short.
_BATCH_REQUESTS = 128
_BATCH_BYTES = 4 * 2**20
_SIGN_OF_LIFE_S = 10
_RECENT = 100

_PAUSE_S = 0.5
MAX_BACKLOG_BYTES = 2**30


class Outage:
    """Waits for an unavailable database. One time limit covers all the waits of one outage."""

    def __init__(self, patience_s: float = 0) -> None:
        self._patience_s = patience_s
        self._began: float | None = None

    def outlast(self, step: Callable[[], None]) -> None:
        """Retries `step` until the database is back, so `step` must be safe to repeat."""
        while True:
            try:
                step()
            except StoreUnavailable as error:
                self.wait(error)
            else:
                self.end()
                return

    def wait(self, error: StoreUnavailable) -> None:
        """Sleeps briefly, or raises the error if the outage has lasted too long."""
        if self._began is None:
            self._began = time.monotonic()
            if self._patience_s:
                log.warning(
                    "The run waits up to %g s for its database. %s", self._patience_s, error
                )
        if time.monotonic() - self._began >= self._patience_s:
            raise error
        time.sleep(_RETRY_PAUSE_S)

    def end(self) -> None:
        self._began = None


class StageTotals:
    """The running totals of a stage, for progress displays."""

    def __init__(self, listener: Callable[[Record], None] | None = None) -> None:
        self._listener = listener
        self.ok = self.failed = self.output_tokens = 0
        self.last_failure: str | None = None
        self.recent_ttft_ms: deque[float] = deque(maxlen=_RECENT)
        self.recent_latency_ms: deque[float] = deque(maxlen=_RECENT)
        self.recording_lag_s: float | None = None

    def add(self, record: Record) -> None:
        if self._listener and not record.warmup:
            self._listener(record)
        if record.outcome == OK:
            self.ok += 1
            self.output_tokens += record.output_tokens or 0
            self.recent_latency_ms.append(record.elapsed_ms)
            if record.ttft_ms is not None:
                self.recent_ttft_ms.append(record.ttft_ms)
        elif record.outcome != CANCELLED:
            self.failed += 1
            self.last_failure = record.outcome


class Recorder:
    """Measures and stores the spool's requests. Only one thread at a time may use it."""

    def __init__(
        self,
        store: RunStore,
        run_id: str,
        folder: Path,
        yardstick: RequestMeasurer,
        cursor: str = "{}",
        outage: Outage | None = None,
    ) -> None:
        self.tally = StageTotals()
        self.folder = folder
        self._store, self._run_id, self._yardstick = store, run_id, yardstick
        self._stored = msgspec.json.decode(cursor, type=Cursor)
        self.saved_at = time.monotonic()
        self._outage = outage or Outage()
        # Requests past the cursor that may be in the store, because their commit was never
        # confirmed.
        self._in_doubt: set[RequestKey] = set()

    def catch_up(self, called_off: Callable[[], bool] = lambda: False) -> None:
        """Stores new requests. After an error or `called_off`, the rest stay in the spool."""
        cursor = dict(self._stored)
        batch: list[Record] = []
        size = earliest = 0
        for sent in read_spool(self.folder, cursor):
            if called_off():
                return
            earliest = min(earliest, sent.exchange.ended) if batch else sent.exchange.ended
            batch.append(self._yardstick.measure(sent))
            size += len(sent.body) + len(sent.exchange.body)
            if len(batch) >= _BATCH_REQUESTS or size >= _BATCH_BYTES:
                self._save(batch, cursor, earliest)
                batch, size = [], 0
        if batch or time.monotonic() - self.saved_at > _SIGN_OF_LIFE_S:
            self._save(batch, cursor, earliest)

    def records(self, level: int | None, *, transcripts: bool = False) -> Iterator[Record]:
        """Yields the stored records, and then those that are still only in the spool."""
        for record in self._in_store(level, transcripts):
            if not (self._in_doubt and RequestKey.of(record) in self._in_doubt):
                yield record
        for sent in read_spool(self.folder, dict(self._stored)):
            if level in (None, sent.level):
                yield self._yardstick.measure(sent)

    def _in_store(self, level: int | None, transcripts: bool) -> Iterator[Record]:
        last = None
        while True:
            rest = self._store.records(self._run_id, level, transcripts=transcripts, after=last)
            try:
                for last in rest:
                    self._outage.end()
                    yield last
            except StoreUnavailable as error:
                self._outage.wait(error)
            else:
                self._outage.end()
                return

    def _save(self, batch: list[Record], cursor: Cursor, earliest: int) -> None:
        try:
            self._store.add_requests(self._run_id, batch, msgspec.json.encode(cursor).decode())
        except StoreUnavailable:
            self._in_doubt.update(map(RequestKey.of, batch))
            raise
        if self._in_doubt:
            self._in_doubt.difference_update(map(RequestKey.of, batch))
        self._stored, self.saved_at = dict(cursor), time.monotonic()
        discard_before(self.folder, cursor)
        for record in batch:
            self.tally.add(record)
        if batch:
            lag_s = round((time.monotonic_ns() - earliest) / SECOND, 3)
            self.tally.recording_lag_s = max(lag_s, self.tally.recording_lag_s or 0)


class RecorderThread:
    """A context manager that runs the recorder in a thread of idle priority.

    A thread can't raise its priority again, so each stage gets a new one.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._error: Exception | None = None
        # The store keeps a request in far less room than the spool does.
        self._most_backlog = min(MAX_BACKLOG_BYTES, shutil.disk_usage(recorder.folder).free // 4)
        self._start(idle_priority=True)

    def __enter__(self) -> "RecorderThread":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def check(self) -> None:
        """Raises the thread's error, if it had one.

        If the backlog threatens to fill the disk, this restarts the thread at normal priority, even
        though it then competes with the senders.
        """
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        backlog = len(segments(self._recorder.folder)) * SEGMENT_BYTES
        if self._idle_priority and backlog > self._most_backlog:
            self._end()
            self._start(idle_priority=False)

    def _start(self, *, idle_priority: bool) -> None:
        self._idle_priority, self._ending = idle_priority, threading.Event()
        self._thread = threading.Thread(target=self._record, name="recorder", daemon=True)
        self._thread.start()

    def _end(self) -> None:
        self._ending.set()
        if sys.platform == "linux" and self._thread.native_id and self._thread.is_alive():
            # Raising the priority needs privileges. Where it works, it shortens the join on a busy
            # machine.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(self._thread.native_id, os.SCHED_OTHER, os.sched_param(0))
        self._thread.join()

    def _record(self) -> None:
        # `nice` is not enough: a sender that wakes would still wait for the end of this thread's
        # time slice.
        if self._idle_priority and sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        try:
            while not self._ending.wait(_PAUSE_S):
                with contextlib.suppress(StoreBusy):
                    self._recorder.catch_up(self._ending.is_set)
        except Exception as error:
            self._error = error
