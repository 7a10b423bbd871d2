"""Stops or removes a run from outside its tester."""

import contextlib
import math
from pathlib import Path

from msgspec.structs import replace

from tokenrig.loadtest.recording.result_writer import now
from tokenrig.loadtest.result import Result, Status
from tokenrig.loadtest.run_folder import RunFolder
from tokenrig.store.runs import QUEUED, RunStore


def unstarted(result: Result, status: Status, error: str | None = None) -> Result:
    """The end of a run that sent nothing."""
    return replace(result, status=status, error=error, ended_at=now())


def ask_to_stop(home: Path, store: RunStore, result: Result) -> None:
    """A queued run ends here and now, unless it has started meanwhile."""
    if result.status == QUEUED:
        stopped = unstarted(result, "stopped")
        if store.end_queued(result.id, stopped.status, stopped.to_json()):
            return
    # A file gets through even when the database is locked.
    if not RunFolder.ask_to_stop(home, result.id):
        store.ask_to_stop(result.id)
    RunFolder.wake_tester(home, result.id)


def remove(home: Path, store: RunStore, run_id: str, patience_s: float = math.inf) -> None:
    store.remove(run_id, patience_s)
    if folder := RunFolder.take_over(home, run_id):
        with contextlib.closing(folder):
            folder.delete()
