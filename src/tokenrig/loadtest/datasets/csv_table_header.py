"""Finds a table's header, and with it the delimiter."""

import csv
import re
from collections.abc import Sequence

import msgspec

from tokenrig.loadtest.datasets.columns import EXPECTED, PLURALS, Layout
from tokenrig.loadtest.datasets.findings import Flaw, shown

DELIMITERS = "\t;,|"
_MOST_TITLE_LINES = 6


class Header(msgspec.Struct, frozen=True):
    line: int
    names: tuple[str, ...]
    delimiter: str
    # Written as `a, b`, so a quote may open after a space.
    spaced: bool
    # The plain names that --columns gives.
    chosen: tuple[str, ...]

    @property
    def layout(self) -> Layout:
        return Layout.of(self.names, self.chosen)

    @property
    def certain(self) -> bool:
        """A title may well read `Prompts`, or `Date,2024-05-01`."""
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


def no_header(opening: Sequence[str]) -> Flaw:
    first = next(line for line in opening if line.strip()).strip()
    return Flaw(
        f"no header names a column to read (the file opens with {shown(first)}). Name a column "
        f"{EXPECTED} (in a trace, timestamp), choose one with --columns, "
        "or name the file .txt for one prompt a line."
    )


def declared_delimiter(line: str) -> str | None:
    match = re.match(r'"?sep=(.)"?[\s,;]*$', line, re.IGNORECASE)
    return match[1] if match and match[1] != '"' else None


def _better_below(header: Header, opening: Sequence[str], delimiters: str) -> Header | None:
    """A title may itself be a column's name, such as `Question`."""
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
    """Under a header that we don't know, a cell may happen to read `question` or `text`."""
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
