"""Lists, reads, stops and removes stored runs.

A run whose tester has died is recovered here, by the first process that reads it.
"""

import contextlib
import math
import time
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path

from msgspec.structs import replace

from tokenrig.config.machine import home_folder
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.recording.result_writer import now
from tokenrig.loadtest.result import Result, Status
from tokenrig.loadtest.run_folder import RunFolder
from tokenrig.loadtest.stored_result import DAMAGED, Summary, read_result, read_summary
from tokenrig.store.database import Database, StoreBusy, StoreError
from tokenrig.store.records import Record
from tokenrig.store.runs import QUEUED, RUNNING, RunStore, StoredRun

LAST = "last"
_STOP_PATIENCE_S = 120


def unstarted(result: Result, status: Status, error: str | None = None) -> Result:
    """The final result of a run that sent nothing."""
    return replace(result, status=status, error=error, ended_at=now())


def ask_to_stop(home: Path, store: RunStore, result: Result) -> None:
    """Asks a run to stop. A queued run ends immediately, unless it has started meanwhile."""
    if result.status == QUEUED:
        stopped = unstarted(result, "stopped")
        if store.end_queued(result.id, stopped.status, stopped.to_json()):
            return
    # A stop file is tried first, because it works even when the database is locked.
    if not RunFolder.ask_to_stop(home, result.id):
        store.ask_to_stop(result.id)
    RunFolder.wake_tester(home, result.id)


def remove(home: Path, store: RunStore, run_id: str, patience_s: float = math.inf) -> None:
    store.remove(run_id, patience_s)
    if folder := RunFolder.take_over(home, run_id):
        with contextlib.closing(folder):
            folder.delete()


class History:
    """Access to the stored runs. Use it as a context manager."""

    def __init__(self) -> None:
        self._home = home_folder()
        self._database = _open_database(self._home)
        self._store = RunStore(self._database)
        self._readers: weakref.WeakSet[Generator[Record, None, None]] = weakref.WeakSet()

    def __enter__(self) -> "History":
        return self

    def __exit__(self, *_: object) -> None:
        # An error's traceback keeps a half-read generator alive until after the database is closed.
        for reader in self._readers:
            reader.close()
        self._database.close()

    @property
    def database(self) -> Database:
        return self._store.database

    def results(self, limit: int | None = None) -> list[Result]:
        """Newest first."""
        return [self._result(run) for run in self._store.find(limit=limit)]

    def summaries(self) -> list[Summary]:
        """A summary of every run, newest first."""
        # Recovering a run writes to the store, so it waits until the scan has ended.
        found = [run if run.status == RUNNING else read_summary(run) for run in self._store.scan()]
        return [Summary.of(self._result(x)) if isinstance(x, StoredRun) else x for x in found]

    def result(self, typed: str) -> Result:
        """`typed` is a run's id, a unique prefix of one, or `last`."""
        found = []
        if typed == LAST:
            found = self._store.find(limit=1)
        elif typed and typed.isprintable():
            found = self._store.find(typed, limit=2)
        if not found:
            raise InvalidInput(f"There is no run '{typed}'. 'tokenrig runs list' shows them.")
        if len(found) > 1:
            raise InvalidInput(f"Several runs' ids start with '{typed}'. Give more of the id.")
        return self._result(found[0])

    def records(
        self, result: Result, level: int | None = None, *, transcripts: bool = False
    ) -> Iterator[Record]:
        """The run's requests in the order in which they started, including warm-up requests."""
        if result.error == DAMAGED:
            raise TokenrigError(DAMAGED)
        reader = self._store.records(result.id, level, transcripts=transcripts)
        for run in self._store.find(result.id, limit=1):
            if run.status == RUNNING and result.status != RUNNING:
                from tokenrig.loadtest.recording.recovery import records_with_spool

                reader = records_with_spool(self._home, self._store, run, level)
        self._readers.add(reader)
        return reader

    def stop(self, result: Result) -> Result:
        """Asks the run to stop, and waits until it has ended."""
        if result.has_ended:
            raise InvalidInput(f"Run {result.id} is not running: it is {result.status}.")
        ask_to_stop(self._home, self._store, result)
        deadline = time.monotonic() + _STOP_PATIENCE_S
        while (result := self.result(result.id)).status == RUNNING:
            if time.monotonic() > deadline:
                raise TokenrigError(
                    f"Run {result.id} was asked to stop, and has not ended yet. It may be "
                    "paused, or still storing its requests. Look again with 'runs show'."
                )
            time.sleep(0.05)
        return result

    def remove(self, result: Result) -> None:
        if result.status == RUNNING:
            raise InvalidInput(f"Run {result.id} is running. Use 'tokenrig runs stop' first.")
        if result.status == QUEUED:
            # The run may be starting at this moment, so it is stopped first.
            self.stop(result)
        remove(self._home, self._store, result.id)

    def _result(self, run: StoredRun) -> Result:
        if run.status != RUNNING:
            return read_result(run)
        from tokenrig.loadtest.recording.recovery import recover

        return recover(self._home, self._store, run)


def _open_database(home: Path) -> Database:
    """Opens the database, even on a full or read-only disk.

    If the fallbacks fail too, the first error is raised, since it is the most informative.
    """
    try:
        return Database(home)
    except StoreBusy:
        raise
    except StoreError:
        with contextlib.suppress(StoreError):
            return Database(home, alone=True)
        with contextlib.suppress(StoreError, OSError):
            if home.is_dir():
                return Database(home, read_only=True)
        raise
