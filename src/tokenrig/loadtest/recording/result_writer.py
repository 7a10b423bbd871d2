"""Saves a run's result as it grows, and checks whether the run must stop.

If the store fails, the measurements stay in the run's folder, so none is lost.
"""

import math
import os
import time
from collections.abc import Callable
from datetime import UTC, datetime

from tokenrig.loadtest.recording.disk_guard import DiskGuard
from tokenrig.loadtest.recording.measurement import RequestMeasurer
from tokenrig.loadtest.recording.recorder import Outage, Recorder
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.run_folder import CAUSE_NOTE, PID_NOTE, RESULT_NOTE, STOP_NOTE, RunFolder
from tokenrig.store.database import Database, StoreBusy, StoreError, StoreUnavailable
from tokenrig.store.runs import RunStore

_LOOK_S = 0.2
_LEAVE_ALONE_S = 60
_OUTAGE_S = 60
_LOOK_AGAIN_S = 2
_SIGN_OF_LIFE_S = 60


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class ResultWriter:
    def __init__(
        self,
        store: RunStore,
        folder: RunFolder,
        result: Result,
        count_tokens: Callable[[str], int] | None,
    ) -> None:
        self._store, self._folder, self._run_id = store, folder, result.id
        self._outage = Outage(_OUTAGE_S)
        yardstick = RequestMeasurer(result.settings, count_tokens)
        self.recorder = Recorder(store, result.id, folder.path, yardstick, outage=self._outage)
        # Why the run is interrupted: the store or the disk is full, or the console is closing.
        self.error: str | None = None
        self._looked_at = -math.inf
        self._busy_until = self._away_until = self._shown_at = 0.0
        folder.leave_note(PID_NOTE, str(os.getpid()))
        folder.reserve_space()
        self._disk = DiskGuard(*filter(None, (folder.path.parent, store.database.folder)))

    @property
    def database(self) -> Database:
        return self._store.database

    @property
    def is_writing(self) -> bool:
        """Whether recent writes to the store have succeeded."""
        return self.error is None and time.monotonic() >= self._busy_until

    def was_asked_to_stop(self) -> bool:
        if time.monotonic() - self._looked_at < _LOOK_S:
            return False
        self._looked_at = time.monotonic()
        if self._folder.read_note(STOP_NOTE) is not None:
            return True
        if cause := self._folder.read_note(CAUSE_NOTE) or self._disk.shortage():
            self.error = cause
            return True
        if time.monotonic() >= self._away_until:
            try:
                self._show_life()
                return self._store.was_asked_to_stop(self._run_id)
            except StoreError:
                # Each attempt may block for seconds, during which the senders' reports go unread.
                self._away_until = time.monotonic() + _LOOK_AGAIN_S
        return False

    def catch_up(self) -> None:
        self._try(self.recorder.catch_up)

    def save(self, result: Result) -> None:
        self._try(lambda: self._set(result))

    def finish(self, result: Result) -> str | None:
        """Stores the final result.

        If that fails, it returns a warning, and the next process to read the run stores the rest.
        """
        self._folder.release_space()
        self._folder.leave_note(RESULT_NOTE, result.to_json())
        try:
            self._outage.outlast(self.recorder.catch_up)
            self._outage.outlast(lambda: self._set(result))
        except StoreError as error:
            return f"The run waits in {self._folder.path} until it can be stored. {error}"
        self._folder.delete()
        return None

    def _set(self, result: Result) -> None:
        self._store.set_result(result.id, result.status, result.to_json())

    def _show_life(self) -> None:
        """Writes a heartbeat if nothing has been stored lately, as while a run waits for a quota.

        Other machines can't see the run's folder, so this is how they know that it is alive.
        """
        if time.monotonic() - max(self.recorder.saved_at, self._shown_at) > _SIGN_OF_LIFE_S:
            self._shown_at = time.monotonic()
            self._store.show_life(self._run_id)

    def _try(self, write: Callable[[], None]) -> None:
        if time.monotonic() < self._busy_until:
            return
        try:
            self._outage.outlast(write)
        except StoreUnavailable as error:
            # A level's metrics are computed from the store, so the run can't go on.
            self._folder.leave_note(CAUSE_NOTE, f"The database was away for over {_OUTAGE_S} s.")
            raise StoreUnavailable(
                f"Run {self._run_id} waits in {self._folder.path} until it can be stored. {error}"
            ) from None
        except StoreBusy:
            # The spool holds everything meanwhile, so we don't wait for the busy store again for a
            # while.
            self._busy_until = time.monotonic() + _LEAVE_ALONE_S
        except StoreError as error:
            self.error = self.error or error.message
