"""Files in our cache appear whole or not at all."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tokenrig.config.machine import cache_folder
from tokenrig.core.errors import Unavailable


def entry(kind: str, label: str, key: object, suffix: str) -> Path:
    """A path that is unique to `key`, and that a person can recognize by `label`."""
    digest = hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest()[:16]
    readable = re.sub(r"[^\w.-]+", "-", label, flags=re.ASCII).strip("-.")[-80:]
    return cache_folder().absolute() / kind / f"{readable}-{digest}{suffix}"


def files_of(path: Path) -> list[Path]:
    """An entry is a file, or a folder of files."""
    return list(path.iterdir()) if path.is_dir() else [path]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def making(target: Path) -> Iterator[Path]:
    """Gives a scratch path, which becomes `target` if it was written and all went well.

    One process at a time holds it, so what a killed one left behind is simply written over.
    """
    from filelock import FileLock  # Slow to import, and not needed for a model that is ready.

    scratch = target.with_suffix(".partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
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
