"""Removes what a killed process left half-made. Locks tell it from work that is still going on."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from tokenrig.config.machine import cache_folder
from tokenrig.models import cache


@contextlib.contextmanager
def downloading(repository: Path) -> Iterator[None]:
    """Notes a folder of the Hugging Face cache for `sweep`, should this process not get to end."""
    note = cache_folder() / "downloads" / f"{secrets.token_hex(8)}.unfinished"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(note.open("xb", buffering=0))
            stack.callback(note.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(os.fsencode(repository.absolute()))
        yield


def sweep() -> None:
    """What can't be removed stays: nothing ever reads it."""
    for scratch in cache_folder().glob("*/*.partial"):
        _remove_unless_locked(scratch, scratch.with_suffix(".lock"))
    for note in cache_folder().glob("downloads/*.unfinished"):
        with contextlib.suppress(OSError), note.open("rb") as file:
            # It is written only once it is locked.
            if written := file.read():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _sweep_repository(Path(os.fsdecode(written)))
                note.unlink()


def _sweep_repository(folder: Path) -> None:
    """ETAG.RANDOM.incomplete is never resumed. ETAG.incomplete, of older hub clients, is."""
    locks = folder.parent / ".locks" / folder.name
    for scratch in folder.glob("blobs/*.*.incomplete"):
        _remove_unless_locked(scratch, locks / f"{scratch.name.partition('.')[0]}.lock")


def _remove_unless_locked(scratch: Path, lock: Path) -> None:
    from filelock import FileLock

    with contextlib.suppress(OSError), FileLock(lock, timeout=0):
        cache.remove(scratch)
