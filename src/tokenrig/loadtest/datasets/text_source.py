"""Opens a file, decompresses and decodes it, and yields its lines."""

import codecs
import contextlib
import gzip
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, BinaryIO, cast

from tokenrig.loadtest.datasets.findings import DatasetError, most_row_bytes, too_large

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_SAVE_AS = "Save it as CSV or JSONL."
_UNPACK = "Unpack it first."
_NOT_TEXT = {
    b"PK\x03\x04": f"it is an Excel workbook (xlsx) or another zip archive. {_SAVE_AS}",
    b"\xd0\xcf\x11\xe0": f"it is an old Excel (xls) or Word file. {_SAVE_AS}",
    b"%PDF-": f"it is a PDF document. {_SAVE_AS}",
    b"{\\rtf": "it is a rich-text (RTF) document. Save it as plain text.",
    b"SQLite format 3\0": f"it is an SQLite database. {_SAVE_AS}",
    b"ARROW1": f"it is an Arrow file. {_SAVE_AS}",
    b"\x28\xb5\x2f\xfd": f"it is compressed with zstd. {_UNPACK}",
    b"\xfd7zXZ": f"it is compressed with xz. {_UNPACK}",
    b"BZh91AY": f"it is compressed with bzip2. {_UNPACK}",
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Run: git lfs pull",
}
_EXAMPLES = "such as cp1252 (Western Windows) or gbk (Chinese Windows)"
_NUL = "there is a NUL byte. Remove it or, if the file is UTF-16, pass --encoding utf-16-le."


@contextlib.contextmanager
def rereadable(path: Path) -> Iterator[Callable[[], BinaryIO]]:
    """Yields a function that opens the file, one time after another, even if it is a pipe."""
    with path.open("rb") as file, contextlib.ExitStack() as stack:
        kept: IO[bytes] = file
        if not file.seekable():
            kept = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, kept)
            kept.flush()
        yield lambda: os.fdopen(os.dup(kept.fileno()), "rb")


@contextlib.contextmanager
def unpacked(file: BinaryIO) -> Iterator[BinaryIO]:
    """Yields the file, decompressed if it is gzip, and closes it afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(file)
        if head(file).startswith(b"\x1f\x8b"):
            file = cast(BinaryIO, stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
        start = head(file)
        for magic, problem in _NOT_TEXT.items():
            if start.startswith(magic):
                raise DatasetError(problem)
        yield file


def head(file: BinaryIO) -> bytes:
    file.seek(0)
    start = file.read(4096)
    file.seek(0)
    return start


def check_encoding(encoding: str) -> None:
    try:
        b"\xff".decode(encoding, "replace")
    except (LookupError, ValueError):
        raise DatasetError(f"--encoding {encoding!r} is not known. Name one {_EXAMPLES}.") from None


def pieces(file: BinaryIO, encoding: str | None) -> Iterator[str]:
    """Yields lines with their endings as LF. A line too long for a row comes in several pieces."""
    codec = _codec(head(file), encoding)
    number, most = 1, most_row_bytes()
    with io.TextIOWrapper(file, codec) as text:
        try:
            while piece := text.readline(most + 2):
                if "\0" in piece:
                    raise DatasetError(_NUL, f"line {number}")
                # Files joined with `cat` have a byte-order mark at the start of each part.
                yield piece.lstrip("\ufeff")
                number += piece[-1] == "\n"
        except UnicodeDecodeError as error:
            # The decoder works a block ahead of the last whole line.
            before = error.object[: error.start].decode(codec, "replace")
            number += len(re.findall(r"\r\n?|\n", before))
            raise DatasetError(
                f"the text is not {codec.upper()}. Save the file as UTF-8, "
                f"or name its encoding with --encoding, {_EXAMPLES}.",
                f"line {number}",
            ) from None
        except UnicodeError as error:
            raise DatasetError(
                f"it is not {codec} ({error}). Change --encoding.", "line 1"
            ) from None


def numbered(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    most = most_row_bytes()
    for number, line in enumerate(lines, 1):
        if len(line) > most + 1:
            raise DatasetError(too_large(), f"line {number}")
        yield number, line


def _codec(start: bytes, encoding: str | None) -> str:
    for mark, codec in _MARKS.items():
        if start.startswith(mark):
            return codec
    codec = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
    wide = codec.startswith(("utf-16-", "utf-32-"))
    # Only the start is checked, since a stray NUL further on is better reported with its line.
    if not wide and start.count(0, 0, 64) > 1:
        order = "be" if start[::2].count(0) > start[1::2].count(0) else "le"
        raise DatasetError(
            "it is binary, or UTF-16 with no byte-order mark. "
            f"Save it as UTF-8 text, or pass --encoding utf-16-{order}."
        )
    return codec


def reads_as_utf8(start: bytes) -> bool:
    """Whether the text is UTF-8 and not just ASCII. Other encodings seldom pass by chance."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return not text.isascii() and not text.startswith("\ufeff")
