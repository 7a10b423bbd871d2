"""Which conversions each model last used, and which of them a running process depends on."""

import atexit
import contextlib
import fcntl
import os
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from tokenrig.config.machine import cache_folder
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Unavailable
from tokenrig.models import cache
from tokenrig.models.files import ModelFiles
from tokenrig.models.locate import anchored

# Locks belong to the process, so their open files are kept here and not by any one object.
_held: dict[Hashable, list[BinaryIO]] = {}


class Use(msgspec.Struct, frozen=True):
    source: str
    engine: str
    weights: str | None
    # File names instead of paths, so that the cache can be moved.
    conversions: tuple[str, ...]


def conversions_in(files: ModelFiles) -> list[Path]:
    paths = (Path(name) for name in (files.gguf, files.packed, files.graph) if name is not None)
    return [path for path in paths if path.parent == cache_folder().absolute() / "converted"]


def record(settings: ModelSettings, files: ModelFiles) -> None:
    key = (anchored(settings.source), settings.engine, settings.weights)
    use = Use(*key, tuple(path.name for path in conversions_in(files)))
    place = cache.entry("uses", Path(use.source).name, key, ".json")
    # The cache may be read-only, and a path may not be valid UTF-8.
    with contextlib.suppress(Unavailable, UnicodeError), cache.making(place) as scratch:
        scratch.write_bytes(msgspec.json.encode(use))


def recorded() -> dict[Path, Use]:
    """Returns the recorded uses by the file that holds each, oldest first."""
    found = []
    for path in cache_folder().glob("uses/*.json"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            use = msgspec.json.decode(path.read_bytes(), type=Use)
            found.append((path.stat().st_mtime_ns, path, use))
    return {path: use for _, path, use in sorted(found)}


def hold(purpose: Hashable, conversions: Iterable[Path]) -> None:
    """Locks conversions against pruning.

    The locks last until this process ends, or calls this again with the same `purpose`.
    """
    files = []
    for conversion in conversions:
        # Where no lock can be made, nothing can be deleted either.
        with contextlib.suppress(OSError):
            files.append(file := _open_lock(conversion))
            fcntl.flock(file, fcntl.LOCK_SH)
            # On a Ray node, the process that prepares the files then execs the worker, which must
            # keep the lock.
            os.set_inheritable(file.fileno(), True)
    earlier, _held[purpose] = _held.get(purpose, []), files
    for file in earlier:
        file.close()


@atexit.register
def _release_all() -> None:
    """Closes the lock files at exit. Otherwise Python would warn that they are still open."""
    for purpose in _held:
        hold(purpose, ())


@contextlib.contextmanager
def unheld(conversion: Path) -> Iterator[None]:
    """Locks a conversion against use. Raises `BlockingIOError` if a process is using it."""
    with _open_lock(conversion) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _open_lock(conversion: Path) -> BinaryIO:
    conversion.parent.mkdir(parents=True, exist_ok=True)
    return conversion.with_suffix(".use.lock").open("a+b")
