"""Records during a stage, on time that nothing else wants."""

import contextlib
import os
import shutil
import sys
import threading

from tokenrig.loadtest.recording.recorder import Recorder
from tokenrig.loadtest.recording.spool import SEGMENT_BYTES, segments
from tokenrig.store.database import StoreBusy

_PAUSE_S = 0.5
MAX_BACKLOG_BYTES = 2**30


class Background:
    """Use it in a `with`. A thread can't get its priority back, so each stage has a new one."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._error: Exception | None = None
        # The store keeps a request in far less room than the spool does.
        self._most_backlog = min(MAX_BACKLOG_BYTES, shutil.disk_usage(recorder.folder).free // 4)
        self._start(humble=True)

    def __enter__(self) -> "Background":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def check(self) -> None:
        """Raises what the thread did. Rather than fill the disk, it competes with the senders."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        backlog = len(segments(self._recorder.folder)) * SEGMENT_BYTES
        if self._humble and backlog > self._most_backlog:
            self._end()
            self._start(humble=False)

    def _start(self, *, humble: bool) -> None:
        self._humble, self._ending = humble, threading.Event()
        self._thread = threading.Thread(target=self._record, name="recorder", daemon=True)
        self._thread.start()

    def _end(self) -> None:
        self._ending.set()
        if sys.platform == "linux" and self._thread.native_id and self._thread.is_alive():
            # Only the privileged may. It saves a wait on a machine that other work keeps busy.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(self._thread.native_id, os.SCHED_OTHER, os.sched_param(0))
        self._thread.join()

    def _record(self) -> None:
        # With `nice`, a sender that wakes would still wait for the end of this thread's slice.
        if self._humble and sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        try:
            while not self._ending.wait(_PAUSE_S):
                with contextlib.suppress(StoreBusy):
                    self._recorder.catch_up(self._ending.is_set)
        except Exception as error:
            self._error = error
