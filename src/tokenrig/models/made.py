"""The files that we made for a source: its conversions, and the receipts of its downloads."""

import contextlib
import os
import typing
from collections.abc import Iterable
from pathlib import Path

from tokenrig.config.machine import cache_folder
from tokenrig.models import cache
from tokenrig.models.locate import Form, anchored, receipt_of, split_source


def note_conversion(target: Path, source: str) -> None:
    """So that it is found even after its source has changed or gone."""
    note = target.with_suffix(".source")
    # The cache may be read-only.
    with contextlib.suppress(OSError):
        if not note.exists():
            note.write_bytes(os.fsencode(anchored(source)))


def discard(source: str, in_use: Iterable[str]) -> int:
    """The bytes freed. `in_use` are other models' sources, which may be or share these files."""
    kept = {os.path.realpath(anchored(other)) for other in in_use}
    if os.path.realpath(source) in kept:
        return 0
    files = [receipt_of(*split_source(source), form) for form in typing.get_args(Form)]
    for note in cache_folder().glob("converted/*.source"):
        graph = note.with_suffix(".openvino")
        converted = graph if graph.exists() else note.with_suffix(".gguf")
        with contextlib.suppress(OSError):
            if os.fsdecode(note.read_bytes()) == source and os.path.realpath(converted) not in kept:
                files += [converted, note]
    freed = 0
    for file in files:
        with contextlib.suppress(OSError):
            size = sum(part.stat().st_size for part in cache.files_of(file))
            cache.remove(file)
            freed += size
    return freed
