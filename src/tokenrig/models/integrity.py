"""Checks that downloads and conversions are intact, without reading them fully at each start."""

import contextlib
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tokenrig.core.errors import Unavailable
from tokenrig.models import cache
from tokenrig.models.progress import Progress, Report
from tokenrig.models.selection import is_weights

_SAMPLES, _SAMPLE_BYTES = 32, 4096
# A file up to this size is checked too quickly to need a progress report.
_QUICK_BYTES = 2**28
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _Fingerprint(msgspec.Struct, array_like=True):
    size: int
    modified_ns: int
    # Two CRC-32 values: of samples spread over the file, and of the whole file.
    sampled: int
    whole: int


def record_conversion(scratch: Path, target: Path) -> None:
    """Records the fingerprints of the file or folder at `scratch`, which will become `target`."""
    prints = {
        str(file.relative_to(scratch)): _Fingerprint(*_quick_fingerprint(file), _checksum(file))
        for file in cache.files_of(scratch)
    }
    target.with_suffix(".check").write_bytes(msgspec.json.encode(prints))


def is_intact_conversion(target: Path) -> bool:
    """Checks a conversion against the fingerprints that were recorded when it was made.

    A file is read in full only if it has been modified or copied since then.
    """
    record = target.with_suffix(".check")
    if not record.exists() and not os.access(target.parent, os.W_OK):
        # It can be neither checked nor made again.
        return target.exists()
    try:
        prints = msgspec.json.decode(record.read_bytes(), type=dict[str, _Fingerprint])
        return all(_matches(target / name, known) for name, known in prints.items())
    except (OSError, msgspec.DecodeError):
        return False


def is_intact_download(path: Path, report: Report = None) -> bool:
    """Checks a file in a snapshot of the Hugging Face cache, without using the network.

    The file is a link to a blob, and a blob of weights is named by its SHA-256.
    """
    if not path.is_file():
        return False
    if not is_weights(path.name):
        return _is_readable(path)
    if not path.is_symlink():
        # Someone has put a file of their own there, or the file system has no links.
        return True
    record, now = record_of_download(path), _quick_fingerprint(path)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        size, modified, sampled = msgspec.json.decode(
            record.read_bytes(), type=tuple[int, int, int]
        )
        # Copying a cache into an image changes the times. If the result can't be recorded there,
        # every start would read the whole model.
        same_time = modified == now[1] or not os.access(record.parent, os.W_OK)
        if (size, sampled) == (now[0], now[2]) and same_time:
            return True
    if not has_checksum(path, path.readlink().name, report):
        return False
    record_download(path)
    return True


def record_download(path: Path) -> None:
    """Records that the file, in its current state, has passed its checksum."""
    with contextlib.suppress(Unavailable), cache.making(record_of_download(path)) as scratch:
        scratch.write_bytes(msgspec.json.encode(_quick_fingerprint(path)))


def record_of_download(path: Path) -> Path:
    return cache.entry("downloads", path.name, str(path.resolve()), ".check")


def has_checksum(file: Path, etag: str, report: Report = None) -> bool:
    """Whether the file's SHA-256 is `etag`.

    Also True if the ETag is not a SHA-256, as with a mirror that makes up its own.
    """
    if not _SHA256.fullmatch(etag):
        return True
    digest, done, size = hashlib.sha256(), 0, file.stat().st_size
    for piece in _pieces(file):
        digest.update(piece)
        done += len(piece)
        if report is not None and size > _QUICK_BYTES and (done % 2**26 == 0 or done == size):
            report(Progress("checking", done, size))
    return digest.hexdigest() == etag


def _is_readable(path: Path) -> bool:
    """Checks only that a JSON file or a template is readable.

    People edit these in the cache, and enforcing a checksum would undo their edits.
    """
    if path.suffix not in (".json", ".jinja"):
        return True
    data = path.read_bytes()
    if path.suffix == ".jinja":
        return bool(data) and b"\0" not in data
    try:
        # A tokenizer can have tens of megabytes, and this builds no objects from them.
        msgspec.json.decode(data, type=msgspec.Raw)
    except (ValueError, RecursionError):
        try:
            # Python, which writes these files, also allows Infinity and a byte order mark.
            json.loads(data)
        except (ValueError, RecursionError):
            return False
    return True


def _matches(file: Path, known: _Fingerprint) -> bool:
    size, modified_ns, sampled = _quick_fingerprint(file)
    if (size, sampled) != (known.size, known.sampled):
        return False
    return modified_ns == known.modified_ns or _checksum(file) == known.whole


def _quick_fingerprint(file: Path) -> tuple[int, int, int]:
    """Returns the size, the modification time, and the CRC-32 of samples of the file."""
    status = file.stat()
    last = max(0, status.st_size - _SAMPLE_BYTES)
    with file.open("rb") as data:
        places = (last * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        samples = b"".join(os.pread(data.fileno(), _SAMPLE_BYTES, at) for at in places)
    return status.st_size, status.st_mtime_ns, zlib.crc32(samples)


def _checksum(file: Path) -> int:
    checksum = 0
    for piece in _pieces(file):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _pieces(file: Path) -> Iterator[bytes]:
    with file.open("rb") as data:
        while piece := data.read(2**18):
            yield piece
