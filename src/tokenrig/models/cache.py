"""Names, locks and writes the entries of our cache. An entry appears complete or not at all."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenrig.config.machine import cache_folder
from tokenrig.core.errors import Unavailable

# Returns a context manager, which is held while we wait for another process to release a lock.
Waiting = Callable[[], contextlib.AbstractContextManager[None]]


def entry(kind: str, label: str, key: object, suffix: str) -> Path:
    """A path that is unique to `key`, and that a person can recognize by `label`."""
    digest = hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest()[:16]
    readable = re.sub(r"[^\w.-]+", "-", label, flags=re.ASCII).strip("-.")[-80:]
    return cache_folder().absolute() / kind / f"{readable}-{digest}{suffix}"


def is_entry(path: Path) -> bool:
    """Whether `entry` could have made this name. TOKENRIG_CACHE may also hold unrelated files."""
    return re.search(r"-[0-9a-f]{16}$", path.stem) is not None and not path.is_symlink()


def size_of(path: Path) -> int:
    """Returns the current size, even while another process is writing or deleting the entry."""
    size = 0
    with contextlib.suppress(OSError):
        for file in files_of(path):
            size += file.stat().st_size
    return size


def files_of(path: Path) -> list[Path]:
    """An entry is a file, or a folder of files."""
    return list(path.iterdir()) if path.is_dir() else [path]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(lock: Path, waiting: Waiting | None, *, of_group: bool = False) -> Iterator[None]:
    """Holds a file lock. With `of_group`, the other users of a shared cache can take it too."""
    from filelock import FileLock, Timeout  # Slow to import, and a ready model doesn't need it.

    lock.parent.mkdir(parents=True, exist_ok=True)
    turn = FileLock(lock, mode=0o664) if of_group else FileLock(lock)
    try:
        turn.acquire(timeout=0)
    except Timeout:
        with waiting() if waiting else contextlib.nullcontext():
            turn.acquire()
    try:
        yield
    finally:
        turn.release()


@contextlib.contextmanager
def making(target: Path, waiting: Waiting | None = None) -> Iterator[Path]:
    """Yields a scratch path. If the block writes it and succeeds, it is renamed to `target`.

    A lock admits one process at a time, so whatever a killed process left is simply overwritten.
    """
    scratch = target.with_suffix(".partial")
    try:
        with locked(target.with_suffix(".lock"), waiting):
            try:
                remove(scratch)
                yield scratch
                if scratch.exists():
                    for file in files_of(scratch):
                        with file.open("rb") as written:
                            os.fsync(written.fileno())
                    scratch.replace(target)
            finally:
                remove(scratch)
    except OSError as error:
        failed = Path(error.filename or target)
        if failed.parent not in (target.parent, scratch) and failed not in target.parents:
            raise  # The caller could not read its input.
        raise Unavailable(
            f"Cannot write {target}: {error.strerror or error}. "
            "Free some space, or set TOKENRIG_CACHE to another folder."
        ) from None
