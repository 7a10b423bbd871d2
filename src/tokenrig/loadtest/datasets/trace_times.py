"""Converts a trace's times to seconds, from numbers, dates or Excel's day counts."""

import re
from datetime import date, timedelta
from typing import Any

from tokenrig.loadtest.datasets.columns import TIMES, Layout
from tokenrig.loadtest.datasets.conventions import DAY_S, SPREADSHEET_DAYS, Conventions
from tokenrig.loadtest.datasets.date_text import (
    bare_clock,
    elapsed_seconds,
    expand_compact,
    lacks_seconds,
    read_moment,
    since_1970_unit,
)
from tokenrig.loadtest.datasets.findings import DatasetError, DatasetWarnings, listed, shown
from tokenrig.loadtest.datasets.numerals import Numerals, is_missing

_STARTS_WITH_CLOCK = re.compile(r"\d\d?:\d\d")
_MIDNIGHT = re.compile(r"[ T]+0?0:00(?::00(?:\.0+)?)?$")
_ROUNDED = re.compile(r"\d[.,]?\d{0,6}E\+(09|1\d)")
_SPREADSHEET_ORIGIN = date(1899, 12, 30)
_SHORT_COMPACT = re.compile(r"[12]\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d[0-5]\d")


class TraceTimeReader:
    """Reads each row's time. All must be of one kind, since two kinds have no common origin."""

    def __init__(
        self, conventions: Conventions, numerals: Numerals, notes: DatasetWarnings
    ) -> None:
        self._conventions = conventions
        self._numerals = numerals
        self._notes = notes
        self._kind: str | None = None
        self._last_s = 0.0

    def seconds(self, record: dict[str, Any], layout: Layout) -> float:
        if not layout.times:
            raise DatasetError(
                f"the row has no time (found {listed(record) or 'nothing'}). Add timestamp "
                "(seconds, or a date and time) or timestamp_ms, or pass the file as --dataset."
            )
        key = layout.keys.get(self._conventions.time_name, layout.times[0])
        value = record[key]
        if is_missing(value):
            raise DatasetError(f"{key!r} is empty. Give every row of a trace a time.")
        if len(layout.times) > 1:
            self._notes.of_file(f"the times are those of {key!r}")
        has_clock = isinstance(value, str) and ":" in value
        number = None if has_clock else self._numerals.parse(key, value)
        if number is not None:
            kind, seconds = self._from_number(key, number, record, layout)
        elif isinstance(value, str):
            kind, seconds = self._from_text(key, value.strip(), record, layout)
        else:
            raise _unreadable(key, value)
        self._kind = self._kind or kind
        if kind != self._kind:
            raise DatasetError(
                f"{key!r} is {shown(value)} ({kind}), but earlier rows hold {self._kind}. "
                "Write all times alike."
            )
        if kind == "times of day" and seconds < self._last_s - DAY_S / 2:
            raise DatasetError(f"{key!r} seems to pass midnight at {value}. Add the dates.")
        self._last_s = seconds
        return seconds

    def _from_number(
        self, key: str, number: float, record: dict[str, Any], layout: Layout
    ) -> tuple[str, float]:
        value = record[key]
        if isinstance(value, str) and _ROUNDED.fullmatch(value):
            raise DatasetError(
                f"{key!r} is {value}, as a spreadsheet rounds it. Save it with all digits."
            )
        per_s = TIMES[layout.names[key]]
        if per_s is None and number >= 10**11 and expand_compact(str(number)):
            return self._from_text(key, str(number), record, layout)
        if per_s in (None, 1) and number >= 10**9:
            per_s = since_1970_unit(number)
            # 240131140509 is probably a compact date. As Unix milliseconds, it would be in 1977.
            if per_s is None or _SHORT_COMPACT.fullmatch(str(number)):
                raise _unreadable(key, value)
        per_s = per_s or self._unnamed_unit(key, layout)
        if per_s < 1 / 3600:
            day = self._day(key, record, layout) if number < 1 else None
            start = self._moment(key, day)[1] if day else 0
            seconds = round(start + number * DAY_S, 3)
            if not (day or number % 1) and ("days", seconds) == (self._kind, self._last_s):
                raise _without_seconds(key, value)
            return "days", seconds
        seconds = number / per_s
        return "dates" if seconds >= 10**8 else "offsets", seconds

    def _unnamed_unit(self, key: str, layout: Layout) -> float:
        per_s = self._conventions.per_s
        like_mooncake = "hashids" in layout.keys and "parentchatid" not in layout.keys
        if per_s == 1 and layout.names[key] == "timestamp" and like_mooncake:
            raise DatasetError(
                f"hash_ids suggests that {key!r} is in milliseconds, but the first row has "
                "none. Name it timestamp_ms or timestamp_s."
            )
        return per_s

    def _from_text(
        self, key: str, text: str, record: dict[str, Any], layout: Layout
    ) -> tuple[str, float]:
        day = self._day(key, record, layout)
        if (clock := bare_clock(text)) and layout.names[key] != "date":
            if not day:
                raise DatasetError(
                    f"{key!r} is {shown(text)}, which may be a date or a time of day. "
                    "Write 14:05:09, or 2024-01-31 14:05:09."
                )
            text = clock
        if day and _STARTS_WITH_CLOCK.match(text):
            text = f"{day} {text}"
        elif (elapsed := elapsed_seconds(text)) is not None:
            return "times of day", elapsed
        kind, seconds = self._moment(key, text)
        if (kind, seconds) == (self._kind, self._last_s) and lacks_seconds(text):
            raise _without_seconds(key, text)
        return kind, seconds

    def _day(self, key: str, record: dict[str, Any], layout: Layout) -> str | None:
        """The `date` column as text, if the time of day is in another column.

        An Excel day count is converted to a date.
        """
        column = layout.keys.get("date")
        if column is None or column == key or is_missing(record[column]):
            return None
        text = str(record[column]).strip()
        if len(text) == 5 and text.isdecimal() and int(text) in SPREADSHEET_DAYS:
            return str(_SPREADSHEET_ORIGIN + timedelta(int(text)))
        return _MIDNIGHT.sub("", text)

    def _moment(self, key: str, text: str) -> tuple[str, float]:
        if moment := read_moment(text, self._conventions.date_order):
            return moment
        raise _unreadable(key, text)


def _without_seconds(key: str, value: Any) -> DatasetError:
    return DatasetError(
        f"{key!r} is {shown(value)} again, without seconds, so these requests would all be "
        "sent at once. Save the times in full, such as yyyy-mm-dd hh:mm:ss.000."
    )


def _unreadable(key: str, value: Any) -> DatasetError:
    return DatasetError(
        f"{key!r} is {shown(value)}, which is not a whole time, or does not agree with the other "
        "rows. Write seconds, or a date and time like 2024-01-31 14:05:09.250."
    )
