"""Rows of text in columns, for the pages of `tokenrig runs`."""

from collections.abc import Sequence

from rich.cells import cell_len

from tokenrig.cli.render.text import printable


def columns(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """`sides` has < or > for each column."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(_padded, row, widths, sides)).rstrip() for row in cells]


def one_line(text: str, longest: int | None = None) -> str:
    shown = printable(text).replace("\n", "\\n").replace("\t", "\\t")
    return shown if longest is None or len(shown) <= longest else f"{shown[: longest - 3]}..."


def _padded(cell: str, width: int, side: str) -> str:
    room = " " * (width - cell_len(cell))
    return cell + room if side == "<" else room + cell
