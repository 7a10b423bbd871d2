"""Writes a run's requests or chunks, a few in memory at a time."""

import re
from collections.abc import Callable, Iterable
from typing import BinaryIO

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.core.extras import install_line
from tokenrig.loadtest.history import History
from tokenrig.loadtest.report.export_export_csv import write_csv
from tokenrig.loadtest.report.export_rows import ChunkRow, RequestRow, Row, chunk_rows, request_row
from tokenrig.loadtest.result import Result

Writer = Callable[[type[Row], Iterable[Row], BinaryIO], None]

# JSON allows these bare, but terminals obey the first and some readers end a line at the rest.
_UNSAFE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")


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
