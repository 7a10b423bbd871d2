"""Infers what no single row shows: the date order, the unit of time and the block size.

These are found in a separate pass before the rows are read. That pass ends as soon as it can.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from tokenrig.loadtest.datasets.columns import TIMES, Layout
from tokenrig.loadtest.datasets.date_text import (
    ORDERS,
    Order,
    bare_clock,
    choose_order,
    possible_orders,
    unordered_date,
)
from tokenrig.loadtest.datasets.fields import unpacked
from tokenrig.loadtest.datasets.findings import DatasetError, DatasetWarnings
from tokenrig.loadtest.datasets.numerals import Numerals, is_missing
from tokenrig.loadtest.datasets.time_columns import TimeColumns
from tokenrig.loadtest.rows import BLOCK_TOKENS

DAY_S = 24 * 3600
# Excel stores a date as a count of days since 1900, or since 1904 on old Macs. This range covers
# 2009 to 2050.
SPREADSHEET_DAYS = range(40_000, 55_000)
_BAILIAN_BLOCK_TOKENS = 16
_SAMPLE_ROWS = 1000
_MOST_DATES = 1000
_BURSTGPT = ("requesttokens", "responsetokens", "logtype")


class Conventions(msgspec.Struct, frozen=True):
    date_order: Order = "dmy"
    # The time column's units per second, used if its name gives no unit.
    per_s: float = 1
    block_tokens: int = BLOCK_TOKENS
    # The normalized name of the column that holds the arrival times.
    time_name: str = ""


def find_conventions(
    records: Iterable[Any], timed: bool, numerals: Numerals, notes: DatasetWarnings
) -> Conventions:
    """As a side effect, `numerals` learns the decimal mark if the first times are ambiguous."""
    blocks, columns = _Blocks(numerals), TimeColumns(numerals)
    dates = defaultdict[str, _Dates](_Dates)
    numbers = defaultdict[str, _Numbers](lambda: _Numbers(numerals))
    for count, value in enumerate(records, 1):
        record = value if isinstance(value, dict) else {"timestamp": value}
        layout = Layout.of(tuple(record))
        blocks.see(record, layout)
        in_doubt = blocks.seen and count < _SAMPLE_ROWS
        if timed and layout.times:
            in_doubt |= columns.see(record, layout)
            for key in layout.times:
                name = layout.names[key]
                in_doubt |= dates[name].see(key, record, layout)
                in_doubt |= numbers[name].see(key, record, layout)
        if not in_doubt:
            break
    notes.file = notes.place = ""
    name = columns.choose({name: each.any_order() for name, each in dates.items()})
    per_s = numbers[name].per_s(blocks, notes)
    return Conventions(dates[name].order(), per_s, blocks.tokens(), name)


def ids_fit(count: int, length: float, block_tokens: int) -> bool:
    """Whether `count` block ids are plausible for `length` tokens. Some traces have one extra."""
    return count <= math.ceil(length / block_tokens) + 1


class _Blocks:
    def __init__(self, numerals: Numerals) -> None:
        self._numerals = numerals
        self.seen = self.bailian = False
        self._most_ids, self._length = 0, 0.0

    def see(self, record: dict[str, Any], layout: Layout) -> None:
        self.bailian |= "parentchatid" in layout.keys
        if (key := layout.keys.get("hashids")) is None:
            return
        self.seen = True
        if is_missing(record[key]) or not layout.input_lengths:
            return
        count = len(unpacked(key, record[key], list))
        length_key = layout.input_lengths[0]
        length = self._numerals.parse(length_key, record[length_key], whole=True)
        if length and length > 0 and count > self._most_ids:
            self._most_ids, self._length = count, length

    def tokens(self) -> int:
        """The block size, estimated from the row with the most ids.

        That row's last block is taken to be half full, as it is on average.
        """
        usual = _BAILIAN_BLOCK_TOKENS if self.bailian else BLOCK_TOKENS
        if ids_fit(self._most_ids, self._length, usual):
            return usual
        size = max(1, self._length / (self._most_ids - 0.5))
        power: int = 2 ** round(math.log2(size))
        return power if abs(self._length / power - self._most_ids) < 2 else round(size)


class _Dates:
    def __init__(self) -> None:
        self._possible = set(ORDERS)
        self._dates: dict[str, None] = {}
        self._key = ""

    def see(self, column: str, record: dict[str, Any], layout: Layout) -> bool:
        """Examines a row, and returns whether more rows are needed."""
        day = layout.keys.get("date")
        for key in (column, day):
            if not (key and isinstance(record[key], str)) or (
                key != day and bare_clock(record[key])
            ):
                continue
            if text := unordered_date(record[key]):
                # A date that fits none of the remaining orders is refused later, with its line
                # number.
                if text not in self._dates and (left := self._possible & possible_orders(text)):
                    self._key, self._possible, self._dates[text] = key, left, None
                return len(self._possible) > 1 and len(self._dates) < _MOST_DATES
        return False

    def any_order(self) -> Order:
        return next(filter(self._possible.__contains__, ORDERS))

    def order(self) -> Order:
        order = choose_order(self._dates, self._possible) if self._dates else "dmy"
        if order is None:
            first, second, *_ = self._dates
            raise DatasetError(
                f"{self._key!r} holds {first} and {second}, and no row shows whether the day or "
                "the month comes first. Write dates like 2024-01-31 14:05:09.250."
            )
        return order


class _Numbers:
    def __init__(self, numerals: Numerals) -> None:
        self._numerals = numerals
        self._key = self._name = ""
        self._least, self._most = math.inf, -math.inf
        self._fractions = self._long_fractions = self._beside_dates = False
        self._burstgpt = self._like_mooncake = False
        self._last, self._gaps = math.nan, -1

    def see(self, key: str, record: dict[str, Any], layout: Layout) -> bool:
        """Examines a row, and returns whether more rows are needed."""
        try:
            number = self._numerals.parse(key, record[key])
        except DatasetError:
            return True
        if number is None or TIMES[layout.names[key]]:
            return False
        self._key, self._name = key, layout.names[key]
        self._least, self._most = min(self._least, number), max(self._most, number)
        self._fractions |= bool(number % 1)
        self._long_fractions |= round(number, 4) != number
        self._beside_dates = self._name != "date" and "date" in layout.keys
        self._gaps += number != self._last
        self._last = number
        usual_name = self._name == "timestamp"
        self._burstgpt = usual_name and any(name in layout.keys for name in _BURSTGPT)
        whole = not self._fractions and number < 10**9 and "hashids" not in layout.keys
        self._like_mooncake = usual_name and whole and "inputlength" in layout.keys
        return self._like_days or self._like_mooncake or (self._least >= 0 and self._most < 1)

    @property
    def _like_days(self) -> bool:
        inside = SPREADSHEET_DAYS.start <= self._least and self._most < SPREADSHEET_DAYS.stop
        return inside and self._most - self._least <= 366

    def per_s(self, blocks: _Blocks, notes: DatasetWarnings) -> float:
        key = self._key
        if not key or self._least >= 10**9 or blocks.bailian or self._burstgpt:
            return 1
        if not (blocks.seen and self._name == "timestamp") and self._counts_days():
            notes.of_file(
                f"{key!r} was read as a spreadsheet's count of days. "
                "Name it timestamp_s if it holds seconds"
            )
            return 1 / DAY_S
        if self._like_mooncake and not blocks.seen:
            self._check_seconds(notes)
        if not blocks.seen or self._name != "timestamp":
            return 1
        if self._fractions:
            raise DatasetError(
                f"{key!r} has decimals, and beside hash_ids it is milliseconds in some traces and "
                "seconds in others. Name it timestamp_ms or timestamp_s."
            )
        notes.of_file(
            f"{key!r} was read as milliseconds, as in Mooncake's traces. "
            "Name it timestamp_s if it holds seconds"
        )
        return 1000

    def _check_seconds(self, notes: DatasetWarnings) -> None:
        """Refuses times that, read as seconds, are too sparse or too long to be what was meant.

        They are probably milliseconds. Other times only get a warning.
        """
        span = self._most - self._least
        gap = span / max(1, self._gaps)
        if gap > 60 or (gap > 10 and span > 3600) or span > 2 * DAY_S:
            raise DatasetError(
                f"{self._key!r} runs from {self._least} to {self._most}, which may be seconds or, "
                "as in Mooncake's traces, milliseconds. Name it timestamp_s or timestamp_ms."
            )
        notes.of_file(
            f"{self._key!r} was read as seconds. Name it timestamp_ms if it holds milliseconds"
        )

    def _counts_days(self) -> bool:
        """Whether the numbers are Excel's day counts.

        Read as seconds, they would be replayed 86,400 times too fast.
        """
        span = self._most - self._least
        if self._like_days and not self._fractions and self._gaps < 1:
            return False
        if self._like_days and self._name.startswith("date"):
            return True
        if self._like_days:
            # Excel's day counts need five decimals to resolve seconds.
            if span <= 2 and self._long_fractions and self._numerals.in_table:
                return True
        elif self._least > 0 and self._most < 1 and self._long_fractions:
            if self._beside_dates:
                return True
            if not self._numerals.in_table:
                return False
        else:
            return False
        raise DatasetError(
            f"{self._key!r} runs from {self._least} to {self._most}, which may be seconds or a "
            "spreadsheet's count of days. Name it timestamp_s or timestamp_days."
        )
