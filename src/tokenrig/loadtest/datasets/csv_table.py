"""Reads CSV and TSV as Excel and people write them: finds the header, then splits the rows."""

import csv
import re
from collections.abc import Iterator, Sequence

import msgspec

from tokenrig.loadtest.datasets.columns import EXPECTED, PLURALS, Layout
from tokenrig.loadtest.datasets.findings import (
    DatasetError,
    DatasetWarnings,
    Record,
    listed,
    most_row_bytes,
    shown,
    too_large,
)

DELIMITERS = "\t;,|"
_MOST_TITLE_LINES = 6

_FOOTER = re.compile(r"```|(?:grand )?totals?:?", re.IGNORECASE)
_QUOTED = re.compile(r'(?:[^"]++|"")*+')
_UNPAIRED = (
    "a quote is not closed at the end of its cell. "
    'Put the cell in double quotes, and double any quote inside it ("").'
)


class Header(msgspec.Struct, frozen=True):
    line: int
    names: tuple[str, ...]
    delimiter: str
    # The header is written as `a, b`, so a quoted cell may begin after a space.
    spaced: bool
    # The normalized names that --columns gives.
    chosen: tuple[str, ...]

    @property
    def layout(self) -> Layout:
        return Layout.of(self.names, self.chosen)

    @property
    def certain(self) -> bool:
        """Whether this is surely a header, and not a title like `Prompts` or `Date,2024-05-01`."""
        layout = self.layout
        if layout.chosen or any(layout.names[key] not in PLURALS for key in layout.prompts):
            return True
        lengths = layout.output_lengths and (layout.prompts or layout.times)
        return bool(lengths or layout.input_lengths or "body" in layout.keys)


def find_header(opening: Sequence[str], chosen: tuple[str, ...]) -> Header | None:
    delimiters = DELIMITERS
    likely = None
    for number, line in enumerate(opening, 1):
        if likely and number > likely.line + _MOST_TITLE_LINES:
            break
        if declared := declared_delimiter(line):
            delimiters = declared
        elif (header := _header(number, line, delimiters, chosen)) and not _is_data(
            header, opening
        ):
            if header.certain:
                return _better_below(header, opening, delimiters) or header
            if not (likely and likely.layout.prompts):
                likely = header
    return likely


def no_header(opening: Sequence[str]) -> DatasetError:
    first = next(line for line in opening if line.strip()).strip()
    return DatasetError(
        f"no header names a column to read (the file opens with {shown(first)}). Name a column "
        f"{EXPECTED} (in a trace, timestamp), choose one with --columns, "
        "or name the file .txt for one prompt a line."
    )


def declared_delimiter(line: str) -> str | None:
    match = re.match(r'"?sep=(.)"?[\s,;]*$', line, re.IGNORECASE)
    return match[1] if match and match[1] != '"' else None


def _better_below(header: Header, opening: Sequence[str], delimiters: str) -> Header | None:
    """The next line if it is a better header, since a title such as `Question` looks like one."""
    lines = enumerate(opening[header.line :], header.line + 1)
    filled = next((found for found in lines if found[1].strip(DELIMITERS + " \n")), None)
    below = filled and _header(*filled, delimiters, header.chosen)
    if not below or below.spaced or not below.certain or any(below.layout.unknown):
        return None
    more = _familiar(below) > _familiar(header)
    plainer = "prompt" in below.layout.keys and "prompt" not in header.layout.keys
    return below if more or plainer else None


def _familiar(header: Header) -> int:
    return sum(bool(name) and name not in header.layout.unknown for name in header.names)


def _is_data(header: Header, opening: Sequence[str]) -> bool:
    """Whether this line is really a row under a header that we don't recognize.

    A cell of such a row may happen to read `question` or `text`.
    """
    layout = header.layout
    familiar = len(header.names) - len(layout.unknown)
    if header.line == 1 or "prompt" in layout.keys or familiar > 1:
        return False
    above = opening[header.line - 2].split(header.delimiter)
    return len(above) == len(header.names) > 1 and all(cell.strip() for cell in above)


def _header(number: int, line: str, delimiters: str, chosen: tuple[str, ...]) -> Header | None:
    if len(line) > 2**16:
        return None
    for delimiter in sorted(delimiters, key=line.count, reverse=True):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = tuple(cell.strip() for cell in cells)
        header = Header(number, names, delimiter, f"{delimiter} " in line, chosen)
        if header.certain or header.layout.prompts or header.layout.times:
            return header
    return None


def table_records(
    lines: Iterator[tuple[int, str]], header: Header, tabs: bool, notes: DatasetWarnings
) -> Iterator[Record]:
    """`tabs` means that the file is TSV, in which some programs quote cells and others never do."""
    for number, line in lines:
        if number == header.line:
            break
        if line.strip(DELIMITERS + ' "\n') and not declared_delimiter(line):
            notes.of_row("text above the header was taken for a title", f"line {number}")
    names = list(header.names)
    if repeated := header.layout.repeated:
        raise DatasetError(
            f"there are two columns {listed(repeated)}. Remove one.", f"line {header.line}"
        )
    rest = _Lines(lines)
    rows = _split(rest, header, tabs, notes) if len(names) > 1 else _whole(rest, tabs)
    while not names[-1]:
        names.pop()
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        place = f"line {number}"
        if cells[0].strip() == names[0] and [c.strip() for c in cells[: len(names)]] == names:
            notes.of_row("a repeat of the header was skipped", place)
            continue
        first = next(filter(None, cells))
        if _FOOTER.fullmatch(first) and (len(names) > 1 or first == "```"):
            notes.of_row(f"{first!r} was taken for the table's footer, and skipped", place)
            continue
        if len(cells) < len(names):
            notes.of_row("a row has fewer cells than the header, and was read as it is", place)
        elif len(cells) > len(names) and _was_cut(cells, len(names), header):
            raise DatasetError(
                f"the row has {len(cells)} cells and the header {len(names)}. "
                f"Put any cell that holds {header.delimiter!r} in double quotes.",
                place,
            )
        yield place, dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False))


def _was_cut(cells: list[str], named: int, header: Header) -> bool:
    """Whether an unquoted delimiter split a cell. Extra empty cells are otherwise harmless."""
    # The last column may be pandas' index, which has no name.
    if len(cells) == len(header.names) == named + 1 > 2 and cells[-1].isdecimal():
        return False
    pushed = len(cells) > len(header.names) and any(cell[:1] == " " for cell in cells[1:named])
    return pushed or bool("".join(cells[named:]).strip())


class _Lines:
    """Keeps the current row's lines, to read them again if a quote turns out to be plain text."""

    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self._lines = lines
        self._returned: list[tuple[int, str]] = []
        self.taken: list[tuple[int, str]] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.pop() if self._returned else next(self._lines))
        return self.taken[-1][1]

    def keep_first(self) -> str:
        """Returns the row's first line, and puts the others back to be read again."""
        self._returned += reversed(self.taken[1:])
        del self.taken[1:]
        return self.taken[0][1].removesuffix("\n")

    def end_row(self) -> int:
        """Forgets the row's lines, and returns the number of the first."""
        number = self.taken[0][0]
        self.taken.clear()
        return number


def _split(
    lines: _Lines, header: Header, tabs: bool, notes: DatasetWarnings
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), most_row_bytes()))
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            filled = [line for _, line in lines.taken if line.strip()]
            # In TSV, a stray quote is plain text if its line and the next are both whole rows. In a
            # truncated cell of several lines, the next line would not be a row.
            if not (tabs and all(line.count("\t") == len(header.names) - 1 for line in filled[:2])):
                problem = too_large() if "limit" in str(error) else _UNPAIRED
                raise DatasetError(problem, f"line {lines.end_row()}") from None
            cells = lines.keep_first().split("\t")
        if tabs and len(lines.taken) > 1:
            shapes = {_shape(line) for _, line in lines.taken if line != "\n"}
            place = f"line {lines.taken[0][0]}"
            whole_rows = set(map(len, shapes)) == {len(header.names)}
            if whole_rows and len(shapes) == 1:
                notes.of_row("a stray quote was kept as text, as its pair is in another row", place)
                cells = lines.keep_first().split("\t")
            elif whole_rows:
                notes.of_row(
                    "a quoted cell holds tabs and lines: a stray quote may join rows", place
                )
        yield lines.end_row(), cells


def _shape(line: str) -> tuple[str, ...]:
    """The kind of each cell. Lines of one shape are rows, not parts of a cell that holds tabs."""
    cells = (cell.strip(' "\n') for cell in line.split("\t"))
    return tuple("number" if cell.replace(".", "").isdigit() else cell and "text" for cell in cells)


def _whole(lines: _Lines, tabs: bool) -> Iterator[tuple[int, list[str]]]:
    """Reads a table of one column. It has nothing to separate, so commas are part of the text."""
    for line in lines:
        text = _unquoted(line, lines, tabs) if line.startswith('"') else line.removesuffix("\n")
        number = lines.end_row()
        if line.strip(",;\n"):
            yield number, [text]


def _unquoted(first: str, lines: _Lines, tabs: bool) -> str:
    parts: list[str] = []
    line, size = first[1:], 0
    while (inside := _QUOTED.match(line)) and size <= most_row_bytes():
        parts.append(inside[0])
        size += inside.end()
        if rest := line[inside.end() :]:
            if not rest[1:].strip():
                return "".join(parts).replace('""', '"')
            if len(parts) == 1:
                return lines.keep_first()  # A sentence that opens with a quotation.
            break
        if not (line := next(lines, "")):
            break
    if tabs:
        return lines.keep_first()
    raise DatasetError(
        too_large() if size > most_row_bytes() else _UNPAIRED, f"line {lines.end_row()}"
    )
