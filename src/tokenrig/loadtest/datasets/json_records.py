"""Reads JSON incrementally: lines, arrays, indented objects, and tables saved as objects."""

import json
import marshal
import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

from tokenrig.loadtest.datasets.columns import CONTEXTS, SYSTEM, Layout, is_read, plain
from tokenrig.loadtest.datasets.conversations import is_message, with_named_conversation
from tokenrig.loadtest.datasets.findings import (
    TOO_DEEP,
    DatasetError,
    DatasetWarnings,
    Record,
    listed,
    most_row_bytes,
    too_large,
)
from tokenrig.loadtest.datasets.literals import DECODER

_BLOCK = 2**18
_GAP = re.compile(r"[\s,]*")
_COMMENT = re.compile(r"[ \t]*(?:#|//|```)")
_LONGEST_NUMBER = 64

_WRAPPERS = {"data", "rows", "records", "items", "examples", "prompts", "questions", "requests"}
_MOST_COLUMNS = 1000
_CHAT_OR_PROMPTS = (
    "'data' may be one conversation or separate prompts. Name it 'prompts', "
    "or list only what the user says under 'turns'."
)


def _without_comments(pieces: Iterator[str]) -> Iterator[str]:
    """Blanks comment lines and Markdown code fences. No line of JSON can start as they do."""
    starts_line = True
    for piece in pieces:
        yield "\n" if starts_line and _COMMENT.match(piece) else piece
        starts_line = piece.endswith("\n")


class TooLong(DatasetError):
    """A value is too large. The scanner is still at its start, so it can be read part by part."""


class Scanner:
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = _without_comments(pieces)
        self._text = ""
        self._at = 0
        self.line = 1
        self._last_start = (0, 1)

    def peek(self) -> str:
        """The next character that is not white space or a comma, or an empty string at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[None]:
        """Yields before each item of the next array, which the caller must then read."""
        return self._parts("]", "array")

    def members(self) -> Iterator[str]:
        """Yields each key of the next object. The caller must then read its value."""
        for _ in self._parts("}", "object"):
            key = self.value()
            if not isinstance(key, str) or self.peek() != ":":
                problem = "it is not valid JSON (expecting a name in double quotes and ':')."
                raise DatasetError(f"{problem} Mend it.", f"line {self.line}")
            self._at += 1
            self.peek()
            yield key

    def _parts(self, closing: str, what: str) -> Iterator[None]:
        start = f"line {self.line}"
        self._at += 1
        while (opening := self.peek()) != closing:
            if not opening:
                raise DatasetError(
                    f"the {what} that starts here never ends. Is the file cut short?", start
                )
            yield
        self._at += 1

    def back(self) -> None:
        """Undoes `value`, if nothing else has been called since."""
        self._at, self.line = self._last_start

    def value(self) -> Any:
        # A number that is split across two pieces would be read as two numbers.
        if len(self._text) - self._at < _LONGEST_NUMBER:
            self._fill()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text can fix only an error in the last line.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > most_row_bytes():
                        raise TooLong(too_large(), f"line {self.line}") from None
                    if self._fill():
                        continue
                raise self._broken(error) from None
            except RecursionError:
                raise DatasetError(TOO_DEEP, f"line {self.line}") from None
            except ValueError:
                problem = "a number is infinite or too long. Replace it."
                raise DatasetError(problem, f"line {self.line}") from None
            self._last_start = (self._at, self.line)
            self._move(end)
            return value

    def _broken(self, error: json.JSONDecodeError) -> DatasetError:
        line = self.line + self._text.count("\n", self._at, error.pos)
        spot = f"column {error.colno}" if line == self.line else f"line {line}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if self._text.startswith("\n", error.pos):
            cause = "The line ends inside a string"
        elif self._text.startswith(("}", "]"), error.pos):
            trailing = self._text[self._at : error.pos].rstrip().endswith(",")
            cause = "A comma comes before the closing bracket" if trailing else cause
        return DatasetError(
            f"the row is not valid JSON ({cause[0].lower()}{cause[1:]} at {spot}). "
            "Mend or remove it.",
            f"line {self.line}",
        )

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        """Doubles the buffer, so that a long row isn't parsed over and over."""
        parts = [self._text[self._at :]]
        wanted = max(_BLOCK, len(parts[0]))
        for piece in self._pieces:
            parts.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def json_records(
    pieces: Iterator[str], chosen: tuple[str, ...], notes: DatasetWarnings
) -> Iterator[Record]:
    scanner = Scanner(pieces)
    count = lists_of_text = 0
    while opening := scanner.peek():
        if opening == "[":
            yield from _array(scanner)
            continue
        place, count = f"line {scanner.line}", count + 1
        try:
            value = scanner.value()
        except TooLong:
            if opening != "{":
                raise
        else:
            if not _holds_rows(value, chosen):
                yield place, value
                continue
            texts = (
                isinstance(said := value.get("data"), list) and said and isinstance(said[0], str)
            )
            lists_of_text += bool(texts)
            if with_named_conversation(value, chosen) is not value:
                # If the object is the whole file, it may be a list of prompts with an id, and not a
                # conversation.
                if texts and count == 1 and not scanner.peek():
                    raise DatasetError(_CHAT_OR_PROMPTS, place)
                yield place, value
                continue
            if lists_of_text > 1:
                raise DatasetError(_CHAT_OR_PROMPTS, place)
            scanner.back()
        yield from _object(scanner, chosen, notes)


def _holds_rows(value: Any, chosen: tuple[str, ...]) -> bool:
    if not isinstance(value, dict) or not value:
        return False
    for key, inner in value.items():
        if isinstance(inner, list) and plain(key) in _WRAPPERS and plain(key) not in chosen:
            beside = Layout.of(tuple(name for name in value if name != key), chosen)
            return not (beside.prompts or beside.times)
    if all(isinstance(inner, dict) for inner in value.values()):
        numbered = all(_is_numbered_row(key, inner, chosen) for key, inner in value.items())
        as_columns = not any(_names_columns(inner, ()) for inner in value.values())
        return numbered or (as_columns and _names_columns(value, chosen))
    return all(key.isdecimal() and key not in chosen for key in value)


def _names_columns(keys: Iterable[str], chosen: tuple[str, ...]) -> bool:
    return any(is_read(key) or plain(key) in chosen for key in islice(keys, _MOST_COLUMNS))


def _is_numbered_row(key: str, value: Any, chosen: tuple[str, ...]) -> bool:
    numbered = any(map(str.isdecimal, key)) and plain(key) not in chosen
    return numbered and (not isinstance(value, dict) or _names_columns(value, chosen))


def _object(scanner: Scanner, chosen: tuple[str, ...], notes: DatasetWarnings) -> Iterator[Record]:
    """Reads {"data": [...]}, and pandas' `to_json()` by columns (its default), index or split."""
    start = f"line {scanner.line}"
    names, others = None, list[str]()
    where = None
    with tempfile.SpooledTemporaryFile(2**22) as spool:
        columns = _Columns(spool)
        for key in scanner.members():
            opening = scanner.peek()
            if opening == "[" and plain(key) in _WRAPPERS and where is None:
                where = f"under '{key}'"
                for number, _ in enumerate(scanner.items(), 1):
                    row = scanner.value()
                    if names and isinstance(row, list) and len(row) == len(names):
                        row = dict(zip(names, row, strict=True))
                    yield f"row {number} of '{key}'", row
            elif opening == "[" and key == "columns":
                names = list(map(str, scanner.value()))
            elif opening == "[":
                for _ in scanner.items():
                    scanner.value()
                others += [] if names and key == "index" else [key]
            elif opening == "{" and (where is None or where.startswith("under")):
                try:
                    value = scanner.value()
                except TooLong:
                    columns.add(key, ((label, scanner.value()) for label in scanner.members()))
                    continue
                if where is None and _is_numbered_row(key, value, chosen):
                    where = "with numbers"
                    yield f"row {key!r}", value
                else:
                    columns.add(key, value.items())
            elif where == "with numbers" or (where is None and key.isdecimal()):
                where = "with numbers"
                yield f"row {key!r}", scanner.value()
            else:
                scanner.value()
                others.append(key)
        if where is None and (others or not columns.names):
            raise DatasetError(too_large(), start)
        if where is None:
            yield from columns.rows()
        elif others := others + columns.names:
            if not chosen and (text := [k for k in others if plain(k) in (*SYSTEM, *CONTEXTS)]):
                raise DatasetError(
                    f"{listed(text)} is beside the rows. Put it in each of them.", start
                )
            notes.of_file(f"the rows {where} were read, and not {listed(others)}")


class _Columns:
    """Buffers a table stored by columns on disk, since no row is whole until the last column."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self.names: list[str] = []
        self._bounds: list[array[int]] = []

    def add(self, name: str, cells: Iterable[tuple[str, Any]]) -> None:
        bounds = array("q", [self._spool.tell()])
        for cell in cells:
            bounds.append(bounds[-1] + self._spool.write(marshal.dumps(cell)))
        self.names.append(name)
        self._bounds.append(bounds)

    def rows(self) -> Iterator[Record]:
        uneven = "the columns do not list the same rows. Save the table as an array of objects."
        if len(set(map(len, self._bounds))) > 1 or len(self.names) > _MOST_COLUMNS:
            raise DatasetError(uneven, "")
        for number in range(1, len(self._bounds[0])):
            labels, values = zip(*(self._cell(each, number) for each in self._bounds), strict=True)
            if len(set(labels)) > 1:
                raise DatasetError(uneven, f"row {number}")
            yield f"row {number}", dict(zip(self.names, values, strict=True))

    def _cell(self, bounds: "array[int]", number: int) -> Any:
        self._spool.seek(bounds[number - 1])
        return marshal.loads(self._spool.read(bounds[number] - bounds[number - 1]))


def _array(scanner: Scanner) -> Iterator[Record]:
    start = f"line {scanner.line}"
    messages: list[Any] = []
    count = 0
    for _ in scanner.items():
        place = f"line {scanner.line}, row {count + 1}"
        value = scanner.value()
        if messages or (not count and is_message(value)):
            messages.append(value)
        else:
            count += 1
            yield place, value
    if messages:
        yield start, messages
    elif count and scanner.peek():
        raise DatasetError(
            "more follows an array of rows. Make it one array, "
            'or write each conversation as {"turns": [...]}.',
            f"line {scanner.line}",
        )
