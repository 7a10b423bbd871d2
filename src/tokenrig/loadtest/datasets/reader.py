"""Reads a dataset or a trace as rows, from one file in any format or from a folder of files."""

import contextlib
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.datasets import text_source
from tokenrig.loadtest.datasets.columns import plain
from tokenrig.loadtest.datasets.conventions import find_conventions
from tokenrig.loadtest.datasets.findings import (
    MAX_DEPTH,
    TOO_DEEP,
    DatasetError,
    DatasetWarnings,
    listed,
    most_row_bytes,
    too_large,
)
from tokenrig.loadtest.datasets.formats import SUFFIXES, records, suffix_of
from tokenrig.loadtest.datasets.numerals import Numerals
from tokenrig.loadtest.datasets.row_shapes import RowShaper
from tokenrig.loadtest.rows import Endpoint, Row
from tokenrig.loadtest.workload.translation import TRANSLATIONS
from tokenrig.protocol.body import nests_deeper

# Files that people, editors, Hugging Face and Spark keep beside the data. The pattern must match a
# whole name.
_NOT_DATA = re.compile(
    r"(?:\.|~\$).*|(?:readme|licen[cs]e|notice)(?:\.(?:txt|md|rst))?|_[^.]*"
    r"|(?:dataset_(?:infos?|dict)|state)\.json",
    re.IGNORECASE,
)
_TOOLS_FOLDER = re.compile(r"\..*|__MACOSX|__pycache__|_temporary|_delta_log|_spark_metadata")

# How to open each file, by its name inside the folder. A lone file's name is empty.
_Files = dict[str, Callable[[], BinaryIO]]


def files_in(folder: Path, notes: DatasetWarnings) -> list[Path]:
    """The data files, relative to the folder and sorted by name, with part-2 before part-10."""
    found: list[Path] = []
    passed_over: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=_raise):
        inside = Path(parent).relative_to(folder)
        passed_over += [f"{inside / name}/" for name in folders if _TOOLS_FOLDER.fullmatch(name)]
        folders[:] = [name for name in folders if not _TOOLS_FOLDER.fullmatch(name)]
        found += [inside / name for name in folders if Path(parent, name).is_symlink()]
        for path in (inside / name for name in names):
            if not _NOT_DATA.fullmatch(path.name):
                found.append(path)
            elif suffix_of(path) in SUFFIXES:
                passed_over.append(str(path))
    found.sort(key=_natural)
    files = [path for path in found if suffix_of(path) in SUFFIXES]
    if not files:
        raise DatasetError(
            f"the folder has no {', '.join(SUFFIXES)} files. Name a file, or another folder."
        )
    texts = [str(path) for path in files if suffix_of(path) == ".txt"]
    if 0 < len(texts) < len(files):
        raise DatasetError(
            f"{listed(texts)} may be notes or prompts, as the other files are not plain text. "
            "Keep the two kinds in separate folders."
        )
    if others := [str(path) for path in found if suffix_of(path) not in SUFFIXES]:
        notes.of_file(
            f"these are not data files by their names, and were not read: {listed(others)}"
        )
    if passed_over:
        notes.of_file(
            "these are hidden or describe the data, and were passed over: "
            + listed(sorted(passed_over))
        )
    return files


def _natural(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], str(path)


def _raise(error: OSError) -> None:
    raise error


def read_rows(
    path: Path,
    *,
    encoding: str | None,
    endpoint: Endpoint,
    timed: bool,
    by_turn: bool,
    note: Callable[[str], None],
    columns: tuple[str, ...] = (),
    shown_as: Path | None = None,
) -> Iterator[Row]:
    """Any row may raise `InvalidInput`. Warnings go to `note` after the last row, with counts."""
    notes, numerals = DatasetWarnings(), Numerals()
    chosen = tuple(map(plain, columns))
    count, any_record = 0, False
    name = shown_as or path

    def each_record(files: _Files, remarks: DatasetWarnings) -> Generator[Any]:
        for notes.file, open_file in files.items():
            remarks.file, notes.place = notes.file, ""
            with text_source.unpacked(open_file()) as file:
                found, delimiter = records(
                    path / notes.file, file, encoding, timed, chosen, remarks
                )
                numerals.start_file(delimiter)
                for notes.place, record in found:
                    yield record
        notes.file = notes.place = ""

    try:
        if encoding is not None:
            text_source.check_encoding(encoding)
        with _files(path, notes) as files:
            # The first pass discards the format's warnings, so that they aren't counted twice.
            with contextlib.closing(each_record(files, DatasetWarnings())) as first_pass:
                conventions = find_conventions(first_pass, timed, numerals, notes)
            shaper = RowShaper(
                endpoint=endpoint,
                timed=timed,
                by_turn=by_turn,
                columns=columns,
                conventions=conventions,
                numerals=numerals,
                notes=notes,
            )
            for record in each_record(files, notes):
                any_record = True
                if row := shaper.row(record):
                    _check_sendable(row)
                    _check_translatable(row, endpoint)
                    count += 1
                    yield row
            shaper.finish()
    except DatasetError as flaw:
        where = ", ".join(filter(None, (str(name / notes.file), flaw.place or notes.place)))
        raise InvalidInput(_storable(f"{where}: {flaw.problem}")) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"the gzip data is damaged ({error})"
        message = f"Cannot read {name / notes.file}: {cause}. Check the path and the file."
        raise InvalidInput(_storable(message)) from None
    if not count:
        lack = "no rows with a prompt" if any_record else "no rows"
        raise InvalidInput(_storable(f"{name} has {lack}. Add some, or name another file."))
    for remark in notes:
        note(_storable(f"{name}: {remark}"))


@contextlib.contextmanager
def _files(path: Path, notes: DatasetWarnings) -> Iterator[_Files]:
    if path.is_dir():
        yield {str(name): partial(_open, path / name) for name in files_in(path, notes)}
    else:
        with text_source.rereadable(path) as open_file:
            yield {"": open_file}


def _open(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():
        raise DatasetError("it is not a regular file. Move it out of the folder.")
    return path.open("rb")


def _storable(message: str) -> str:
    """Escapes a file name that is not UTF-8, since these messages are stored and sent."""
    return message.encode(errors="backslashreplace").decode()


def _check_translatable(row: Row, endpoint: Endpoint) -> None:
    """Tries the translation now, so that an error has a line number and comes before any load."""
    if translate := TRANSLATIONS.get(endpoint):
        translate([message for turn in row.turns for message in turn.messages], row.fields)


def _check_sendable(row: Row) -> None:
    try:
        size = len(msgspec.msgpack.encode(row))
        too_deep = size > MAX_DEPTH and nests_deeper(msgspec.json.encode(row), MAX_DEPTH)
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        raise DatasetError(
            f"the text holds \\u{half:x}, which is half a character. Remove it."
        ) from None
    except OverflowError:
        raise DatasetError("a number does not fit in 64 bits. Shorten it.") from None
    except RecursionError:
        raise DatasetError(TOO_DEEP) from None
    if size > most_row_bytes():
        raise DatasetError(too_large())
    if too_deep:
        raise DatasetError(TOO_DEEP)
