"""The spool: files that hold finished exchanges until there is time to store them.

Each sender writes a series of files, so that those which have been stored can be deleted. Writes
are unbuffered, so a request that has been written survives any crash of our processes.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import Sent

SEGMENT_BYTES = 8 * 2**20
# For each sender: the file being read, and how far.
Cursor = dict[int, tuple[int, int]]

_SUFFIX = ".spool"
_LENGTH = struct.Struct("<I")
_encode_into = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.Decoder(Sent).decode


class SpoolWriter:
    def __init__(self, folder: Path, sender: int) -> None:
        self._folder, self._sender = folder, sender
        self._segment = -1
        self._file: FileIO | None = None
        self._size = 0
        self._buffer = bytearray()

    def open(self) -> FileIO:
        """A file is always kept open, since connections may take every other descriptor."""
        if self._file is None:
            self._segment, self._size = self._segment + 1, 0
            with self._explained():
                self._file = FileIO(self._folder / f"{self._sender}-{self._segment}{_SUFFIX}", "x")
        return self._file

    def add(self, sent: Sent) -> None:
        if self._size >= SEGMENT_BYTES:
            self.close()
        # The buffer is reused, since allocating memory costs more than copying into it.
        file, buffer = self.open(), self._buffer
        _encode_into(sent, buffer, _LENGTH.size)
        _LENGTH.pack_into(buffer, 0, len(buffer) - _LENGTH.size)
        self._size += len(buffer)
        with self._explained():
            written = file.write(buffer)
            while written < len(buffer):
                written += file.write(buffer[written:])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # The file may end in a partial record, after which nothing could be read. So the next
            # record starts a new file.
            self.close()
            raise TokenrigError(
                f"Cannot keep the replies in {self._folder}: {error.strerror}. "
                "Free some space, or set TOKENRIG_HOME to a folder on another disk."
            ) from None

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def segments(folder: Path) -> list[tuple[int, int, Path]]:
    """Lists the spool's files, each with its sender and its number in that sender's series."""
    named = ((path.stem.partition("-"), path) for path in folder.glob(f"*-*{_SUFFIX}"))
    return sorted((int(sender), int(place), path) for (sender, _, place), path in named)


def read_spool(folder: Path, cursor: Cursor) -> Iterator[Sent]:
    """Yields the complete records after `cursor`, and advances `cursor` past each one."""
    # Files are listed before any is read, so a file whose successor is listed is complete.
    for sender, segment, path in segments(folder):
        at_segment, offset = cursor.get(sender, (0, 0))
        if segment < at_segment:
            continue
        with path.open("rb") as file:
            left = os.fstat(file.fileno()).st_size - file.seek(offset * (segment == at_segment))
            while left >= _LENGTH.size:
                (size,) = _LENGTH.unpack(file.read(_LENGTH.size))
                left -= _LENGTH.size + size
                if left < 0:
                    break
                try:
                    sent = _decode(file.read(size))
                except msgspec.DecodeError:
                    # A power cut can leave anything at a file's end.
                    break
                cursor[sender] = segment, file.tell()
                yield sent


def discard_before(folder: Path, cursor: Cursor) -> None:
    for sender, segment, path in segments(folder):
        if segment < cursor.get(sender, (0, 0))[0]:
            # In a read-only home the file stays, but the cursor still marks it as stored.
            with contextlib.suppress(OSError):
                path.unlink()
