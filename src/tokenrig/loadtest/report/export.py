"""Writes a run's requests or chunks as CSV, JSONL or Parquet, holding few in memory at once."""

import codecs
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import BinaryIO

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.core.install_hints import install_line
from tokenrig.loadtest.history import History
from tokenrig.loadtest.report.export_rows import ChunkRow, RequestRow, Row, chunk_rows, request_row
from tokenrig.loadtest.result import Result

# Excel's limit for a cell, in UTF-16 code units.
_LONGEST_CELL = 32_767
_CUT = "[cut]"
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# Text that a spreadsheet would run as a formula. It may trim leading blanks first, and East Asian
# versions accept the full-width signs too.
_FORMULA = re.compile("[\t\r]|[\\s\u200b-\u200f\u2060\ufeff]*[=+\\-@＝＋－＠]")

Writer = Callable[[type[Row], Iterable[Row], BinaryIO], None]

# JSON allows these bare, but terminals obey the first and some readers end a line at the rest.
_UNSAFE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")


def write_csv(shape: type[Row], rows: Iterable[Row], file: BinaryIO) -> None:
    # Without the byte order mark, Excel reads the file in the machine's old code page.
    file.write(codecs.BOM_UTF8 + ",".join(shape.__struct_fields__).encode() + b"\r\n")
    for row in rows:
        file.write(",".join(map(_cell, msgspec.structs.astuple(row))).encode() + b"\r\n")


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    # Always in quotes, because some spreadsheets split at semicolons and tabs as well.
    return '"' + _spreadsheet_safe(text).replace('"', '""') + '"' if text else ""


def _spreadsheet_safe(text: str) -> str:
    if _FORMULA.match(text):
        text = f"'{text}"
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    if 2 * len(text) > _LONGEST_CELL and len(units := text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
        return units[: 2 * (_LONGEST_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
    return text


def find_writer(format_name: str) -> Writer:
    if format_name != "parquet":
        return {"csv": write_csv, "jsonl": _write_jsonl}[format_name]
    try:
        from tokenrig.loadtest.report.export_parquet import write_parquet
    except ImportError:
        raise InvalidInput(f"Parquet needs pyarrow. {install_line('parquet')}") from None
    return write_parquet


def export(
    history: History, result: Result, write: Writer, file: BinaryIO, *, chunks: bool = False
) -> None:
    records = history.records(result, transcripts=not chunks)
    if chunks:
        write(ChunkRow, (row for record in records for row in chunk_rows(result, record)), file)
    else:
        write(RequestRow, (request_row(result, record) for record in records), file)


def _write_jsonl(_: type[Row], rows: Iterable[Row], file: BinaryIO) -> None:
    for row in rows:
        line = msgspec.json.encode(row)
        if not line.isascii() or b"\x7f" in line:
            line = _UNSAFE.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), line)
        file.write(line + b"\n")
