"""Creates, lists and deletes a source's conversions, and deletes its download records."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tokenrig.config.machine import cache_folder
from tokenrig.models import cache, conversions_in_use, integrity, leftovers
from tokenrig.models.locate import anchored, receipts_of, remove_receipt, split_source
from tokenrig.models.progress import Report, on_standard_error, say_waiting

_KINDS = (".gguf", ".openvino", ".packed")


def ensure_conversion(
    target: Path, source: str, write: Callable[[Path], None], report: Report = None
) -> None:
    """Calls `write` with a scratch path to create `target`, unless `target` is already intact."""
    conversions_in_use.hold(target.suffix, [target])
    if not integrity.is_intact_conversion(target):
        waiting = say_waiting(
            report or on_standard_error(source),
            "packing" if target.suffix == ".packed" else "converting",
        )
        with cache.making(target, waiting) as scratch:
            # Another process may have made it while we waited for our turn.
            if not integrity.is_intact_conversion(target):
                cache.remove(target)
                write(scratch)
                integrity.record_conversion(scratch, target)
    _note_conversion(target, source)


def _note_conversion(target: Path, source: str) -> None:
    """Records a conversion's source, so that it is found even after the source changes or goes."""
    note = target.with_suffix(".source")
    # The cache may be read-only.
    with contextlib.suppress(OSError):
        if not note.exists():
            note.write_bytes(os.fsencode(anchored(source)))


def conversions() -> dict[Path, str | None]:
    """Maps each conversion to its source, if known.

    A file with neither a .source nor a .check file beside it is not ours.
    """
    found: dict[Path, str | None] = {}
    for path in sorted(cache_folder().absolute().glob("converted/*")):
        if path.suffix in _KINDS and cache.is_entry(path):
            try:
                found[path] = os.fsdecode(path.with_suffix(".source").read_bytes())
            except OSError:
                if path.with_suffix(".check").exists():
                    found[path] = None
    return found


def remove_conversion(path: Path) -> None:
    # The .check and .source files go last, so that a half-deleted folder is still known to be ours.
    for file in (path, path.with_suffix(".check"), path.with_suffix(".source")):
        cache.remove(file)


def discard(source: str, in_use: Iterable[str]) -> int:
    """Deletes what we made for a source, and returns the bytes freed.

    `in_use` are other models' sources, which may be these files or share them.
    """
    others = [anchored(other) for other in in_use]
    kept = set(map(os.path.realpath, others))
    if os.path.realpath(source) in kept:
        return 0
    freed, uses = 0, conversions_in_use.recorded()
    shared = {name for use in uses.values() if use.source in others for name in use.conversions}
    for path, made_of in conversions().items():
        if made_of == source and path.name not in shared and os.path.realpath(path) not in kept:
            with contextlib.suppress(OSError):
                size = cache.size_of(path)
                remove_conversion(path)
                freed += size
    repository = split_source(source)[0]
    if all(split_source(other)[0] != repository for other in others):
        for leftover in (one for one in leftovers.downloads() if one.repository == repository):
            with contextlib.suppress(OSError), leftovers.abandoned(leftover):
                size = cache.size_of(leftover.path)
                leftovers.remove(leftover)
                freed += size
    records = [path for path, use in uses.items() if use.source == source]
    for receipt, located in receipts_of(source).items():
        remove_receipt(receipt, located)
        records += map(integrity.record_of_download, located.paths)
    for record in records:
        with contextlib.suppress(OSError):
            record.unlink()
    return freed
