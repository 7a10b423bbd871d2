"""JSON lines, arrays and indented objects, and the objects in which programs save a table."""

import marshal
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

from tokenrig.loadtest.datasets.columns import CONTEXTS, SYSTEM, Layout, is_read, plain
from tokenrig.loadtest.datasets.conversations import is_message, with_named_conversation
from tokenrig.loadtest.datasets.findings import Flaw, Notes, Record, listed, too_large
from tokenrig.loadtest.datasets.json_records_json_scanner import Scanner, TooLong

_WRAPPERS = {"data", "rows", "records", "items", "examples", "prompts", "questions", "requests"}
_MOST_COLUMNS = 1000
_CHAT_OR_PROMPTS = (
    "'data' may be one conversation or separate prompts. Name it 'prompts', "
    "or list only what the user says under 'turns'."
)


def json_records(pieces: Iterator[str], chosen: tuple[str, ...], notes: Notes) -> Iterator[Record]:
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
                # An object that is the whole file may have an id for its list of prompts.
                if texts and count == 1 and not scanner.peek():
                    raise Flaw(_CHAT_OR_PROMPTS, place)
                yield place, value
                continue
            if lists_of_text > 1:
                raise Flaw(_CHAT_OR_PROMPTS, place)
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


def _object(scanner: Scanner, chosen: tuple[str, ...], notes: Notes) -> Iterator[Record]:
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
            raise Flaw(too_large(), start)
        if where is None:
            yield from columns.rows()
        elif others := others + columns.names:
            if not chosen and (text := [k for k in others if plain(k) in (*SYSTEM, *CONTEXTS)]):
                raise Flaw(f"{listed(text)} is beside the rows. Put it in each of them.", start)
            notes.of_file(f"the rows {where} were read, and not {listed(others)}")


class _Columns:
    """No row is whole until the last column has come, so the cells wait on disk."""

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
            raise Flaw(uneven, "")
        for number in range(1, len(self._bounds[0])):
            labels, values = zip(*(self._cell(each, number) for each in self._bounds), strict=True)
            if len(set(labels)) > 1:
                raise Flaw(uneven, f"row {number}")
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
        raise Flaw(
            "more follows an array of rows. Make it one array, "
            'or write each conversation as {"turns": [...]}.',
            f"line {scanner.line}",
        )
