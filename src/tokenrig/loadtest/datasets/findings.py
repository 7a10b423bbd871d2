"""What the dataset readers share: records, errors, warnings and the limits on a row's size."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tokenrig.core.errors import InvalidInput

ROW_VARIABLE = "TOKENRIG_ROW_MIB"
MAX_DEPTH = 64
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} deep. Flatten or remove it."

# A place, such as "line 3", and what the file holds there.
Record = tuple[str, Any]


class DatasetError(Exception):
    """An error in a dataset, with its remedy. The reader adds the file's name and the location."""

    def __init__(self, problem: str, place: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.place = place


def most_row_bytes() -> int:
    typed = os.environ.get(ROW_VARIABLE) or "16"
    if not (typed.isdecimal() and len(typed) < 5 and 1 <= int(typed) <= 1024):
        raise InvalidInput(f"{ROW_VARIABLE} must be a whole number from 1 to 1024.")
    return int(typed) * 2**20


def too_large() -> str:
    most = most_row_bytes() // 2**20
    return f"the row is over {most} MiB. Shorten or remove it, or raise {ROW_VARIABLE}."


class DatasetWarnings:
    """Gathers warnings, so that each is given once however many rows it concerns."""

    def __init__(self) -> None:
        # The current reading position. `file` is empty unless the dataset is a folder.
        self.file = self.place = ""
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def of_file(self, remark: str) -> None:
        self._first.setdefault(remark, "")

    def of_row(self, remark: str, place: str | None = None) -> None:
        if remark not in self._first:
            self._first[remark] = ", ".join(filter(None, (self.file, place or self.place)))
        self._counts[remark] += 1

    def __iter__(self) -> Iterator[str]:
        for remark, place in self._first.items():
            count = self._counts[remark]
            where = f"{count:,} rows, the first at {place}" if count > 1 else place
            yield f"{remark} ({where})." if count else f"{remark}."


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 50 else f"{text[:47]}..."


def listed(names: Iterable[str], most: int = 12) -> str:
    quoted = [shown(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
