"""Parquet, whose columns have the same types whatever a run holds."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from operator import attrgetter
from typing import Any, BinaryIO

import msgspec
import pyarrow
import pyarrow.parquet

from tokenrig.loadtest.report.export_rows import Row, Step

_PLAIN = {int: pyarrow.int64(), float: pyarrow.float64(), str: pyarrow.string()}
_TYPES: dict[Any, Any] = {
    **_PLAIN,
    **{kind | None: column for kind, column in _PLAIN.items()},
    bool: pyarrow.bool_(),
    datetime: pyarrow.timestamp("us", tz="UTC"),
    dict[str, str]: pyarrow.map_(pyarrow.string(), pyarrow.string()),
    list[Step]: pyarrow.list_(pyarrow.struct({"step": _PLAIN[str], "at_ms": _PLAIN[float]})),
}
_GROUP_BYTES = 2**24
# About what a row's objects take besides its text.
_ROW_BYTES = 512


def write_parquet(shape: type[Row], rows: Iterable[Row], file: BinaryIO) -> None:
    schema = pyarrow.schema({f.name: _TYPES[f.type] for f in msgspec.structs.fields(shape)})
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _groups(rows):
            columns = {name: list(map(attrgetter(name), group)) for name in schema.names}
            if "steps" in columns:
                columns["steps"] = msgspec.to_builtins(columns["steps"])
            writer.write_table(pyarrow.table(columns, schema=schema))


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Groups rows by size, since one request's prompt may outweigh a thousand others."""
    group: list[Row] = []
    size = 0
    for row in rows:
        group.append(row)
        size += _ROW_BYTES + len(msgspec.msgpack.encode(row))
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
