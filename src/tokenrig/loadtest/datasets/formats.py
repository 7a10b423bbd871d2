"""Chooses how to read a file: by its name, unless its content clearly shows another format."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from tokenrig.loadtest.datasets import text_source
from tokenrig.loadtest.datasets.columns import Layout, is_read
from tokenrig.loadtest.datasets.csv_table import (
    Header,
    declared_delimiter,
    find_header,
    no_header,
    table_records,
)
from tokenrig.loadtest.datasets.findings import DatasetError, DatasetWarnings, Record
from tokenrig.loadtest.datasets.json_records import json_records
from tokenrig.loadtest.datasets.parquet import parquet_records

_OPENING_LINES = 50
_OPENING_CHARS = 2**18
_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[\[{"])')
_FIRST_KEYS = re.compile(r'"([^"\\]{1,40})"\s*:')
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".txt", ".parquet")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def records(
    path: Path,
    file: BinaryIO,
    encoding: str | None,
    timed: bool,
    chosen: tuple[str, ...],
    notes: DatasetWarnings,
) -> tuple[Iterator[Record], str | None]:
    """The file's records and, for a table, its delimiter."""
    suffix = suffix_of(path)
    start = text_source.head(file)
    if start.startswith(b"PAR1") and (suffix == ".parquet" or b"\0" in start):
        return parquet_records(file, chosen), None
    if encoding and not encoding.lower().startswith("utf") and text_source.reads_as_utf8(start):
        notes.of_file(f"it looks like UTF-8, but was read as {encoding}, as --encoding asks")
    rest = text_source.pieces(file, encoding)
    opening = _opening(rest)
    lines = chain(opening, rest)
    text = "".join(opening)
    if not text.strip():
        return iter(()), None
    if suffix in _JSON_SUFFIXES:
        return json_records(lines, chosen, notes), None
    if _JSON.match(text) and (suffix != ".txt" or chosen or _names_a_column(text)):
        if suffix == ".txt":
            notes.of_file("it was read as JSON, not as one prompt a line")
        return json_records(lines, chosen, notes), None
    if suffix == ".parquet":
        raise DatasetError(
            "it is not a Parquet file. Name it for what it holds, such as .csv or .txt."
        )
    header = find_header(opening, chosen)
    if header and (suffix in _TABLE_SUFFIXES or timed or _plainly_heads(header, opening)):
        if suffix == ".txt":
            notes.of_file(f"it was read as a table, with its header on line {header.line}")
        # A table of one column has no delimiter, so only the file's name can show that it is TSV.
        tabs = header.delimiter == "\t" if len(header.names) > 1 else suffix == ".tsv"
        return table_records(text_source.numbered(lines), header, tabs, notes), header.delimiter
    if suffix in _TABLE_SUFFIXES:
        raise no_header(opening)
    if suffix not in ("", ".txt") or (header and _comes_first(header, opening)):
        notes.of_file("it was read as plain text, with every line a prompt")
    return _text_records(lines), None


def _opening(pieces: Iterator[str]) -> list[str]:
    opening = []
    filled = size = 0
    for piece in pieces:
        opening.append(piece)
        if piece.strip():
            filled, size = filled + 1, size + len(piece)
        if filled == _OPENING_LINES or size > _OPENING_CHARS:
            break
    return opening


def _names_a_column(text: str) -> bool:
    layout = Layout.of(tuple(_FIRST_KEYS.findall(text[:4096])))
    return bool(layout.prompts or layout.input_lengths or layout.times)


def _comes_first(header: Header, opening: list[str]) -> bool:
    above = opening[: header.line - 1]
    return all(not line.strip() or declared_delimiter(line) for line in above)


def _plainly_heads(header: Header, opening: list[str]) -> bool:
    """Whether the line is clearly a header, in a file that is not named as a table.

    Excel saves tables as .txt too, but a prompt may also read `Question, anyone?`.
    """
    known = sum(map(is_read, header.names))
    if header.layout.chosen or (header.delimiter == "\t" and known > 1):
        return True
    tight = len(header.names) > 1 and not header.spaced
    named = known > 1 or tight or header.layout.names[header.names[0]] == "prompt"
    return header.certain and named and _comes_first(header, opening)


def _text_records(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in text_source.numbered(lines):
        if line.strip():
            yield f"line {number}", line.removesuffix("\n")
