"""Chooses the column of arrival times, when several columns are named like times.

`timestamp` and `arrival_time` are trusted. But a log's `time` is often how long the request took,
and its `offset` a position in a queue, so these are compared with the other columns.
"""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

from tokenrig.loadtest.datasets.columns import TIMES, VAGUE_TIMES, Layout
from tokenrig.loadtest.datasets.date_text import (
    Order,
    bare_clock,
    elapsed_seconds,
    expand_compact,
    read_moment,
    since_1970_unit,
)
from tokenrig.loadtest.datasets.findings import DatasetError
from tokenrig.loadtest.datasets.numerals import Numerals, is_missing

_Kind = Literal["numbers", "clocks", "days", "dates"]
_SAMPLE_ROWS = 1000
# This many durations would not be in rising order by chance.
_RISING_ROWS = 10


class _Column(NamedTuple):
    name: str
    kind: _Kind
    # Seconds, by row.
    times: dict[int, float]


class TimeColumns:
    def __init__(self, numerals: Numerals) -> None:
        self._numerals = numerals
        self._layout: Layout | None = None
        self._cells: defaultdict[str, list[Any]] = defaultdict(list)

    def see(self, record: dict[str, Any], layout: Layout) -> bool:
        """Examines a row, and returns whether more rows are needed."""
        first = self._layout = self._layout or layout
        if len(first.times) < 2 or first.names[first.times[0]] not in VAGUE_TIMES:
            return False
        if len(self._cells[first.times[0]]) == _SAMPLE_ROWS:
            return False
        for key in first.times:
            self._cells[key].append(record.get(key))
        return True

    def choose(self, orders: dict[str, Order]) -> str:
        """The chosen column's normalized name. `orders` has each column's date order."""
        if not self._layout:
            return ""
        names, (key, *others) = self._layout.names, self._layout.times
        first = self._read(key, orders)
        for other in others if first.times else ():
            if (winner := _arrivals(first, self._read(other, orders))) is None:
                raise DatasetError(
                    f"{key!r} and {other!r} disagree on when the requests came. "
                    "Name the right one timestamp, with any unit that it has, as in timestamp_ms."
                )
            if winner is not first:
                return winner.name
        return names[key]

    def _read(self, key: str, orders: dict[str, Order]) -> _Column:
        """Skips unreadable cells. They are refused later, if this column is chosen."""
        assert self._layout
        name = self._layout.names[key]
        kinds: set[_Kind] = set()
        times = {}
        for row, cell in enumerate(self._cells[key]):
            if not is_missing(cell) and (read := self._cell(name, cell, orders.get(name, "dmy"))):
                kinds.add(read[0])
                times[row] = read[1]
        # A single time at midnight does not mean that the column holds only days.
        return _Column(name, "dates" if "dates" in kinds else min(kinds, default="numbers"), times)

    def _cell(self, name: str, cell: Any, order: Order) -> tuple[_Kind, float] | None:
        try:
            number = self._numerals.parse(name, cell)
        except DatasetError:
            return None
        text = str(cell).strip()
        if number is not None and not expand_compact(text):
            if number >= 10**9 and (per_s := since_1970_unit(number)):
                return "dates", number / per_s
            return "numbers", number / (TIMES[name] or 1)
        text = text if name == "date" else bare_clock(text) or text
        if (elapsed := elapsed_seconds(text)) is not None:
            return "clocks", elapsed
        if not (moment := read_moment(text, order)):
            return None
        kind, seconds = moment
        return (
            "clocks" if kind == "times of day" else "dates" if seconds % 86_400 else "days",
            seconds,
        )


def _arrivals(first: _Column, other: _Column) -> _Column | None:
    """The column that holds the arrivals, or None if unclear. `first` has the likelier name."""
    values, other_values = list(first.times.values()), set(other.times.values())
    if not other_values or (first.kind == "dates" and other.kind != "dates"):
        return first
    if other.name == "date":
        # A `date` column may only supply the day for a time of day in the other column.
        if other.kind == "dates" and first.kind == "clocks":
            return other
        whole_days = other.kind != "dates" and not any(value % 1 for value in other_values)
        if whole_days and (first.kind == "clocks" or _are_parts_of_a_day(values)):
            return first
    rising = values == sorted(values)
    # A column that never changes tells when the recording began.
    if len(other_values) == 1:
        return first if rising or first.kind != "numbers" else None
    if _agree(first.times, other.times):
        return first
    may_be_durations = not (
        first.kind == "dates"
        or first.name.startswith("offset")
        or (rising and len(values) >= _RISING_ROWS)
    )
    return other if other.kind == "dates" and may_be_durations else None


def _agree(times: dict[int, float], others: dict[int, float]) -> bool:
    """Whether the columns differ by a constant. One of them may be truncated to whole seconds."""
    shifts = [seconds - others[row] for row, seconds in times.items() if row in others]
    return not shifts or max(shifts) - min(shifts) < 1


def _are_parts_of_a_day(numbers: list[float]) -> bool:
    """Whether these are fractions of a day, which is how Excel stores a time of day."""
    return all(0 <= n < 1 for n in numbers) and any(round(n, 4) != n for n in numbers)
