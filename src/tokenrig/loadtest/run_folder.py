"""The files of a run in progress. Whoever holds the folder's lock is the run's only writer."""

import contextlib
import fcntl
import os
import shutil
import time
from pathlib import Path

import psutil

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.recording.spool import segments

# Notes are small files in the folder. These two hold the final result, in case the store can't take
# it, and the tokenizer's location.
RESULT_NOTE = "result.json"
TOKENIZER_NOTE = "tokenizer"
STOP_NOTE = "stop"
# Why the run was interrupted, written by whichever process ends it or sees it die.
CAUSE_NOTE = "cause"
PROGRESS_NOTE = "progress.json"
PID_NOTE = "pid"

_SPOOLS = "spool"
_LOCK = "lock"
# Disk space that is reserved and later released, so that the run's end can be stored even on a full
# disk.
_RESERVE_BYTES = 16 * 2**20
_FORGOTTEN_S = 3600


class RunFolder:
    def __init__(self, path: Path, *, lock: bool = True) -> None:
        self.path = path
        # Opened read-only, so that we can tell whether the owner is alive even in a read-only home.
        self._lock = os.fdopen(os.open(path / _LOCK, os.O_RDONLY | os.O_CREAT, 0o666), "rb")
        try:
            if lock:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._lock.close()
            raise

    @classmethod
    def create(cls, home: Path, run_id: str) -> "RunFolder":
        path = home / _SPOOLS / run_id
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return cls(path)
        except OSError as error:
            raise TokenrigError(
                f"Cannot make {path}: {error.strerror}. Free some space, or set TOKENRIG_HOME."
            ) from None

    @classmethod
    def take_over(cls, home: Path, run_id: str) -> "RunFolder | None":
        """Locks an abandoned folder. None if its owner is alive, or there is no such folder."""
        try:
            return cls(home / _SPOOLS / run_id)
        except OSError:
            return None

    @classmethod
    def lent(cls, home: Path, run_id: str) -> "RunFolder":
        """Opens a folder whose lock is held by the parent process, which we can't outlive."""
        return cls(home / _SPOOLS / run_id, lock=False)

    @staticmethod
    def peek(home: Path, run_id: str, note: str) -> str | None:
        return _read(home / _SPOOLS / run_id / note)

    @staticmethod
    def exists(home: Path, run_id: str) -> bool:
        return (home / _SPOOLS / run_id).exists()

    @staticmethod
    def ask_to_stop(home: Path, run_id: str) -> bool:
        """Writes the stop note, and returns whether that worked."""
        with contextlib.suppress(OSError):
            (home / _SPOOLS / run_id / STOP_NOTE).touch()
            return True
        return False

    @staticmethod
    def wake_tester(home: Path, run_id: str) -> None:
        """Resumes a tester that is suspended, as by Ctrl-Z, and its senders."""
        path = home / _SPOOLS / run_id
        with contextlib.suppress(psutil.Error, ValueError):
            tester = psutil.Process(int(_read(path / PID_NOTE) or ""))
            # The PID may belong to another process by now, or come from another container.
            if str((path / _LOCK).resolve()) in (file.path for file in tester.open_files()):
                suspended = tester.status() == psutil.STATUS_STOPPED
                for process in (*tester.children(), tester) if suspended else ():
                    process.resume()

    @classmethod
    def sweep(cls, home: Path) -> None:
        """Deletes the folders of testers that were killed before their first request."""
        for path in (home / _SPOOLS).glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _FORGOTTEN_S and not segments(path):
                    with contextlib.closing(cls(path)) as folder:
                        folder.delete()

    def reserve_space(self) -> None:
        if hasattr(os, "posix_fallocate"):
            with contextlib.suppress(OSError), (self.path / "reserve").open("wb") as file:
                size = min(_RESERVE_BYTES, shutil.disk_usage(self.path).free // 4)
                os.posix_fallocate(file.fileno(), 0, size)

    def release_space(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / "reserve").unlink()

    def leave_note(self, name: str, text: str) -> None:
        """Writes a note for other processes. This may fail silently, so it may be missing."""
        with contextlib.suppress(OSError):
            draft = self.path / f"{name}.draft"
            draft.write_bytes(os.fsencode(text))
            draft.rename(self.path / name)

    def read_note(self, name: str) -> str | None:
        return _read(self.path / name)

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def close(self) -> None:
        self._lock.close()


def _read(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return None
