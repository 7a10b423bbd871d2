"""Finds and removes the partial downloads and conversions that interrupted processes leave.

A partial file whose lock is held is still being written.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenrig.config.machine import cache_folder
from tokenrig.models import cache

# The name tells our partial downloads from those of other programs in the same folder.
_PARTIAL = ".tokenrig.incomplete"


class Leftover(NamedTuple):
    path: Path
    # The process that is writing the file holds this lock.
    lock: Path
    # The repository, if this is a download. A download can be resumed.
    repository: str | None = None


def partial_of(blob: Path) -> Path:
    return blob.with_name(blob.name + _PARTIAL)


def lock_of(partial: Path) -> Path:
    """Returns the lock that the hub's own client takes for this blob."""
    storage = partial.parents[1]
    return storage.parent / ".locks" / storage.name / f"{partial.name.removesuffix(_PARTIAL)}.lock"


def note_download(partial: Path, repository: str) -> None:
    """Records a partial download's path, so that finding it doesn't need the hub's client."""
    with contextlib.suppress(OSError):
        note = _note_of(partial)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(os.fsencode(f"{repository}\n{partial.absolute()}"))


def forget_download(partial: Path) -> None:
    with contextlib.suppress(OSError):
        _note_of(partial).unlink()


def conversions() -> list[Leftover]:
    found = cache_folder().absolute().glob("*/*.partial")
    return [Leftover(path, path.with_suffix(".lock")) for path in found if cache.is_entry(path)]


def downloads() -> list[Leftover]:
    found = []
    for note in cache_folder().glob("downloads/*.unfinished"):
        with contextlib.suppress(OSError):
            repository, _, path = os.fsdecode(note.read_bytes()).partition("\n")
            if path.endswith(_PARTIAL):
                found.append(Leftover(Path(path), lock_of(Path(path)), repository))
    return found


@contextlib.contextmanager
def abandoned(leftover: Leftover) -> Iterator[None]:
    """Locks a leftover so that nobody resumes it. Raises `TimeoutError` if it is in use."""
    from filelock import FileLock

    with FileLock(leftover.lock, timeout=0):
        yield


def remove(leftover: Leftover) -> None:
    cache.remove(leftover.path)
    forget_download(leftover.path)


def sweep() -> None:
    """Removes half-made conversions, which nothing ever reads. Downloads stay, to be resumed."""
    for leftover in conversions():
        with contextlib.suppress(OSError), abandoned(leftover):
            remove(leftover)


def _note_of(partial: Path) -> Path:
    return cache.entry("downloads", "partial", str(partial.absolute()), ".unfinished")
