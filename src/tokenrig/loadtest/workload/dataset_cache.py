"""Writes a checked dataset or trace to disk once, in a form that senders can read by index."""

import contextlib
import hashlib
import mmap
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.rows import BLOCK_TOKENS, Row
from tokenrig.protocol.secrets import in_fields

_ROWS, _PLACES, _TIMES = "rows", "places", "times"
_FILES = (_ROWS, _PLACES, _TIMES)
_PIECE_BYTES = 2**16
# Every request is searched for each secret. If rows hold more than this many, they are probably ids
# and not API keys.
_MOST_SECRETS = 64


class Contents(msgspec.Struct):
    rows: int = 0
    digest: str = ""
    longest_conversation: int = 0
    # Counts of turns: all of them, those with their own output limit, those that leave the prompt
    # to the run, and those with a length for a synthetic prompt.
    turns: int = 0
    with_limit: int = 0
    without_prompt: int = 0
    made_up: int = 0
    # API keys that were found among the rows' fields.
    secrets: set[str] = set()


def write_dataset_cache(folder: Path, rows: Iterable[Row]) -> Contents:
    """Sorts a trace's rows by time, and shifts the times to start at zero."""
    contents, digest = Contents(), hashlib.sha256()
    ends, times = array("q", [0]), array("d")
    with (folder / _ROWS).open("wb") as file:
        for row in rows:
            data = msgspec.msgpack.encode(row)
            digest.update(_identity(row))
            ends.append(ends[-1] + file.write(data))
            times.append(row.at_s or 0)
            _count(row, contents)
    order = sorted(range(len(times)), key=times.__getitem__) if any(times) else range(len(times))
    (folder / _PLACES).write_bytes(array("q", (ends[i + end] for i in order for end in (0, 1))))
    (folder / _TIMES).write_bytes(array("d", (times[i] - times[order[0]] for i in order)))
    contents.digest = digest.hexdigest()[:16]
    return contents


def pieces_of_dataset_cache(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Yields the files in pieces for a `DatasetCacheCopy`, or nothing if the run has no dataset."""
    for name in _FILES if (folder / _ROWS).exists() else ():
        with (folder / name).open("rb") as file:
            while data := file.read(_PIECE_BYTES):
                yield name, data


class DatasetCacheFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self) -> "DatasetCache":
        with contextlib.ExitStack() as stack:
            return DatasetCache(
                {n: stack.enter_context((self._folder / n).open("rb")) for n in _FILES}
            )


class DatasetCacheCopy:
    """A copy on another machine. Its files are unnamed, so they vanish however the process ends."""

    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        self._failure: OSError | None = None

    def add(self, name: str, data: bytes) -> None:
        try:
            if name not in self._files:
                self._files[name] = tempfile.TemporaryFile()  # noqa: SIM115
            self._files[name].write(data)
            self._files[name].flush()
        except OSError as error:
            self._failure = error

    def open(self) -> "DatasetCache":
        if self._failure:
            raise TokenrigError(
                f"A node cannot keep its copy of the prompts: {self._failure.strerror}. Free some "
                "space there, or start Ray with another TMPDIR."
            )
        return DatasetCache(self._files)


class DatasetCache:
    def __init__(self, files: Mapping[str, IO[bytes]]) -> None:
        self._rows = _mapped(files[_ROWS])
        self._places = _mapped(files[_PLACES]).cast("q")
        self.times_s: Sequence[float] = _mapped(files[_TIMES]).cast("d")
        self._decode = msgspec.msgpack.Decoder(Row).decode

    def row(self, index: int) -> Row:
        """The index wraps around after the last row."""
        place = 2 * (index % len(self.times_s))
        return self._decode(self._rows[self._places[place] : self._places[place + 1]])


def _identity(row: Row) -> bytes:
    """The bytes that a row adds to the digest.

    The default block size is left out, so that digests stay comparable with those of stored runs.
    """
    turns = [
        (turn.messages, turn.max_tokens, turn.input_tokens, turn.blocks)
        if turn.block_tokens == BLOCK_TOKENS
        else turn
        for turn in row.turns
    ]
    return msgspec.msgpack.encode((turns, row.fields, row.at_s))


def _count(row: Row, contents: Contents) -> None:
    contents.rows += 1
    contents.turns += len(row.turns)
    contents.longest_conversation = max(contents.longest_conversation, len(row.turns))
    if row.fields and len(contents.secrets) < _MOST_SECRETS:
        contents.secrets.update(in_fields(row.fields))
    for turn in row.turns:
        contents.with_limit += turn.max_tokens is not None
        contents.made_up += turn.input_tokens is not None
        contents.without_prompt += not (turn.messages or turn.input_tokens or holds_prompt(row))


def holds_prompt(row: Row) -> bool:
    return "prompt" in row.fields or "input" in row.fields


def _mapped(file: IO[bytes]) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
