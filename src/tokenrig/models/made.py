"""The files that we made for a source: its conversions, and the receipts of its downloads."""

import contextlib
import os
import typing
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from tokenrig.config.machine import cache_folder
from tokenrig.models import cache
from tokenrig.models.locate import Form, anchored, receipt_of, split_source

_SAMPLES, _SAMPLE_BYTES = 32, 4096


class _Fingerprint(msgspec.Struct, array_like=True):
    size: int
    modified_ns: int
    # CRC-32, of a few places spread over the file and of all of it.
    sampled: int
    whole: int


def ensure_conversion(target: Path, source: str, write: Callable[[Path], None]) -> None:
    """Has `write` make the file or folder at a scratch path, unless `target` is as it was made."""
    if not _is_intact(target):
        with cache.making(target) as scratch:
            # Another process may have made it while we waited for our turn.
            if not _is_intact(target):
                cache.remove(target)
                write(scratch)
                files = cache.files_of(scratch)
                prints = {str(file.relative_to(scratch)): _fingerprint(file) for file in files}
                target.with_suffix(".check").write_bytes(msgspec.json.encode(prints))
    _note_conversion(target, source)


def _is_intact(target: Path) -> bool:
    """A file is read whole only if it has been written to, or copied, since it was made."""
    record = target.with_suffix(".check")
    if not record.exists() and not os.access(target.parent, os.W_OK):
        # It can be neither checked nor made again.
        return target.exists()
    try:
        prints = msgspec.json.decode(record.read_bytes(), type=dict[str, _Fingerprint])
        return all(_matches(target / name, known) for name, known in prints.items())
    except (OSError, msgspec.DecodeError):
        return False


def _fingerprint(file: Path) -> _Fingerprint:
    status = file.stat()
    return _Fingerprint(status.st_size, status.st_mtime_ns, _sampled(file), _checksum(file))


def _matches(file: Path, known: _Fingerprint) -> bool:
    status = file.stat()
    if (status.st_size, _sampled(file)) != (known.size, known.sampled):
        return False
    return status.st_mtime_ns == known.modified_ns or _checksum(file) == known.whole


def _sampled(file: Path) -> int:
    last = max(0, file.stat().st_size - _SAMPLE_BYTES)
    with file.open("rb") as data:
        places = (last * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        return zlib.crc32(b"".join(os.pread(data.fileno(), _SAMPLE_BYTES, at) for at in places))


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as data:
        while piece := data.read(2**18):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _note_conversion(target: Path, source: str) -> None:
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
        folders = (note.with_suffix(suffix) for suffix in (".openvino", ".packed"))
        converted = next(filter(Path.exists, folders), note.with_suffix(".gguf"))
        with contextlib.suppress(OSError):
            if os.fsdecode(note.read_bytes()) == source and os.path.realpath(converted) not in kept:
                files += [converted, note, note.with_suffix(".check")]
    freed = 0
    for file in files:
        with contextlib.suppress(OSError):
            size = sum(part.stat().st_size for part in cache.files_of(file))
            cache.remove(file)
            freed += size
    return freed
