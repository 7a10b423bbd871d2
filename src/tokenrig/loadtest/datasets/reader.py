"""Reads a dataset or a trace, in any format, as rows."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.datasets import source
from tokenrig.loadtest.datasets.findings import (
    MAX_DEPTH,
    TOO_DEEP,
    Flaw,
    Notes,
    most_row_bytes,
    too_large,
)
from tokenrig.loadtest.datasets.formats import records
from tokenrig.loadtest.datasets.numerals import Numerals
from tokenrig.loadtest.datasets.shapes import RowShaper
from tokenrig.loadtest.rows import Endpoint, Row
from tokenrig.loadtest.translation.table import TRANSLATIONS
from tokenrig.wire.body import nests_deeper


def read_rows(
    path: Path,
    *,
    encoding: str | None,
    endpoint: Endpoint,
    timed: bool,
    by_turn: bool,
    note: Callable[[str], None],
    shown_as: Path | None = None,
) -> Iterator[Row]:
    """Any row may raise `InvalidInput`. Warnings go to `note` after the last, with their counts."""
    notes = Notes()
    count = 0
    # A file's name need not be UTF-8, and these messages are stored and sent.
    name = str(shown_as or path).encode(errors="backslashreplace").decode()
    try:
        if encoding is not None:
            source.check_encoding(encoding)
        with source.opened(path) as file:
            found, delimiter = records(path, file, encoding, timed, notes)
            shaper = RowShaper(endpoint, timed, by_turn, Numerals(delimiter), notes)
            for notes.place, record in found:
                if row := shaper.row(record):
                    _check_sendable(row)
                    _check_translatable(row, endpoint)
                    count += 1
                    yield row
            shaper.finish()
    except Flaw as flaw:
        where = ", ".join(filter(None, (name, flaw.place or notes.place)))
        raise InvalidInput(f"{where}: {flaw.problem}") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"the gzip data is damaged ({error})"
        raise InvalidInput(f"Cannot read {name}: {cause}. Check the path and the file.") from None
    if not count:
        lack = "no rows with a prompt" if notes.place else "no rows"
        raise InvalidInput(f"{name} has {lack}. Add some, or name another file.")
    for remark in notes:
        note(f"{name}: {remark}")


def _check_translatable(row: Row, endpoint: Endpoint) -> None:
    """Here a flaw has a line, and stops the run before any load."""
    if translate := TRANSLATIONS.get(endpoint):
        translate([message for turn in row.turns for message in turn.messages], row.fields)


def _check_sendable(row: Row) -> None:
    try:
        size = len(msgspec.msgpack.encode(row))
        too_deep = size > MAX_DEPTH and nests_deeper(msgspec.json.encode(row), MAX_DEPTH)
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        raise Flaw(f"the text holds \\u{half:x}, which is half a character. Remove it.") from None
    except OverflowError:
        raise Flaw("a number does not fit in 64 bits. Shorten it.") from None
    except RecursionError:
        raise Flaw(TOO_DEEP) from None
    if size > most_row_bytes():
        raise Flaw(too_large())
    if too_deep:
        raise Flaw(TOO_DEEP)
