"""CSV and TSV, as spreadsheets and people write them."""

import csv
import re
from collections.abc import Iterator

from tokenrig.loadtest.datasets.findings import (
    Flaw,
    Notes,
    Record,
    listed,
    most_row_bytes,
    too_large,
)
from tokenrig.loadtest.datasets.header import DELIMITERS, Header, declared_delimiter

_FOOTER = re.compile(r"```|(?:grand )?totals?:?", re.IGNORECASE)
_QUOTED = re.compile(r'(?:[^"]++|"")*+')
_UNPAIRED = (
    "a quote is not closed at the end of its cell. "
    'Put the cell in double quotes, and double any quote inside it ("").'
)


def table_records(
    lines: Iterator[tuple[int, str]], header: Header, notes: Notes
) -> Iterator[Record]:
    for number, line in lines:
        if number == header.line:
            break
        if line.strip(DELIMITERS + ' "\n') and not declared_delimiter(line):
            notes.of_row("text above the header was taken for a title", f"line {number}")
    names = list(header.names)
    if repeated := header.layout.repeated:
        raise Flaw(f"there are two columns {listed(repeated)}. Remove one.", f"line {header.line}")
    rows = _split(lines, header) if len(names) > 1 else _whole(lines)
    while not names[-1]:
        names.pop()
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        place = f"line {number}"
        if cells[0].strip() == names[0] and [c.strip() for c in cells[: len(names)]] == names:
            notes.of_row("a repeat of the header was skipped", place)
            continue
        if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            notes.of_row("a quoted cell holds tabs and lines: a stray quote may join rows", place)
        first = next(filter(None, cells))
        if _FOOTER.fullmatch(first) and (len(names) > 1 or first == "```"):
            notes.of_row(f"{first!r} was taken for the table's footer, and skipped", place)
            continue
        if len(cells) < len(names):
            notes.of_row("a row has fewer cells than the header, and was read as it is", place)
        elif len(cells) > len(names) and _was_cut(cells, len(names), header):
            raise Flaw(
                f"the row has {len(cells)} cells and the header {len(names)}. "
                f"Put any cell that holds {header.delimiter!r} in double quotes.",
                place,
            )
        yield place, dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False))


def _was_cut(cells: list[str], named: int, header: Header) -> bool:
    """Spare empty cells are harmless, unless a comma in a sentence pushed them there."""
    pushed = len(cells) > len(header.names) and any(cell[:1] == " " for cell in cells[1:named])
    return pushed or bool("".join(cells[named:]).strip())


def _split(lines: Iterator[tuple[int, str]], header: Header) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), most_row_bytes()))
    reader = csv.reader(
        (line for _, line in lines),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        strict=True,
    )
    number = header.line + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise Flaw(too_large() if "limit" in str(error) else _UNPAIRED, f"line {number}") from None


def _whole(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
    """With one column there is nothing to separate, so commas are part of the text."""
    for number, line in lines:
        if line.startswith('"'):
            yield number, [_unquoted(line, lines, f"line {number}")]
        elif line.strip(",;\n"):
            yield number, [line.removesuffix("\n")]


def _unquoted(first: str, lines: Iterator[tuple[int, str]], place: str) -> str:
    parts: list[str] = []
    line, size = first[1:], 0
    while (inside := _QUOTED.match(line)) and size <= most_row_bytes():
        parts.append(inside[0])
        size += inside.end()
        if rest := line[inside.end() :]:
            if not rest[1:].strip():
                return "".join(parts).replace('""', '"')
            if len(parts) == 1:
                return first.removesuffix("\n")  # A sentence that opens with a quotation.
            break
        if not (line := next(lines, (0, ""))[1]):
            break
    raise Flaw(too_large() if size > most_row_bytes() else _UNPAIRED, place)
