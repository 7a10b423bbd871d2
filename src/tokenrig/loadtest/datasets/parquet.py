"""Reads Parquet, and converts its values to JSON's types."""

import datetime
import decimal
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

from tokenrig.core.install_hints import install_line
from tokenrig.loadtest.datasets.columns import is_read, plain
from tokenrig.loadtest.datasets.findings import DatasetError, Record

_BATCH_ROWS = 1024


def parquet_records(file: BinaryIO, chosen: tuple[str, ...]) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise DatasetError(
            f"reading Parquet needs pyarrow, which is not installed. {install_line('parquet')}"
        ) from None
    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file)
        names = table.schema_arrow.names
        wanted = [field.name for field in table.schema_arrow if _is_wanted(field, chosen)]
        for batch in table.iter_batches(
            _BATCH_ROWS, columns=wanted or names[:1], use_threads=False
        ):
            columns = [_values(column) for column in batch.columns]
            for values in zip(*columns, strict=True):
                number += 1
                row = dict.fromkeys(names)
                try:
                    for name, value in zip(batch.schema.names, values, strict=True):
                        row[name] = _cleaned(value) if name in wanted else None
                except UnicodeDecodeError:
                    problem = f"{name!r} holds bytes. Store text, and images as data: URLs."
                    raise DatasetError(problem, f"row {number}") from None
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise DatasetError(
            f"it cannot be read as Parquet ({cause}). Save or download it again."
        ) from None


def _is_wanted(field: Any, chosen: tuple[str, ...]) -> bool:
    """Skips costly images and vectors. Unused text is loaded, to check that no input is lost."""
    if is_read(field.name) or plain(field.name) in chosen:
        return True
    return not chosen and "string" in str(field.type) and "binary" not in str(field.type)


def _values(column: Any) -> Any:
    import pyarrow

    # Python's times stop at microseconds. Dropping the zone leaves UTC.
    if pyarrow.types.is_timestamp(column.type):
        column = column.cast(pyarrow.timestamp("us"), safe=False)
    elif pyarrow.types.is_duration(column.type):
        column = column.cast(pyarrow.duration("us"), safe=False)
    return column.to_pylist()


def _cleaned(value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case dict():
            # Every struct has the fields of all the others in its column, filled with nulls.
            # A message's null content is real: it stands beside tool calls.
            return {
                key: _cleaned(inner)
                for key, inner in value.items()
                if inner is not None or (key == "content" and value.get("role"))
            }
        case [tuple(), *_]:
            return {str(key): _cleaned(inner) for key, inner in value}
        case list():
            return [_cleaned(inner) for inner in value]
        case float() | decimal.Decimal():
            return float(value) if math.isfinite(value) else None
        case bytes():
            return value.decode()
        case datetime.timedelta():
            minutes, rest = divmod(value, datetime.timedelta(minutes=1))
            return f"{minutes // 60}:{minutes % 60:02}:{rest.total_seconds():09.6f}"
    return str(value)
