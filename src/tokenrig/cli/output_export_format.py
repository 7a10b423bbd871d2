"""Which format an export is written in."""

import sys
from pathlib import Path

from tokenrig.core.errors import InvalidInput

_BY_EXTENSION = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}


def choose_format(asked: str | None, destination: str) -> str:
    if destination == "-":
        if asked == "parquet" and sys.stdout.isatty():
            raise InvalidInput("Parquet is not text. Name a file with --output.")
        return asked or "csv"
    if found := asked or _BY_EXTENSION.get(Path(destination).suffix.lower()):
        return found
    raise InvalidInput(
        f"The name '{destination}' does not tell the format. End it in .csv, .jsonl or .parquet, "
        "or give --format."
    )
