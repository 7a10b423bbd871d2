"""Aligns rows of plain text in columns, for every table that a command prints.

rich measures the cells, so that wide characters line up. Its `Table` is not used, because it takes
about 30 times as long: seconds for a list of 10,000 runs. No text is wrapped or read as markup.
"""

from collections.abc import Sequence

from rich.cells import cell_len

from tokenrig.cli.render.text import printable


def columns(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """One line for each row. `sides` has < for a column that is aligned left, and > for right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = column_widths(cells)
    return [aligned(row, widths, sides) for row in cells]


def column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def aligned(row: Sequence[str], widths: Sequence[int], sides: str, gap: int = 2) -> str:
    return (" " * gap).join(map(_padded, row, widths, sides)).rstrip()


def one_line(text: str, longest: int | None = None) -> str:
    """Escapes line feeds, tabs and control characters, and cuts the text to `longest`."""
    shown = printable(text).replace("\n", "\\n").replace("\t", "\\t")
    return shown if longest is None or len(shown) <= longest else f"{shown[: longest - 3]}..."


def _padded(cell: str, width: int, side: str) -> str:
    room = " " * (width - cell_len(cell))
    return cell + room if side == "<" else room + cell
