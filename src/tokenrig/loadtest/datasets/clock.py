"""The times of a trace, as seconds."""

import re
from datetime import date, timedelta
from typing import Any

from tokenrig.loadtest.datasets.columns import TIMES, Layout
from tokenrig.loadtest.datasets.conventions import DAY_S, SPREADSHEET_DAYS, Conventions
from tokenrig.loadtest.datasets.dates import expand_compact, lacks_seconds, read_moment
from tokenrig.loadtest.datasets.findings import Flaw, Notes, listed, shown
from tokenrig.loadtest.datasets.numerals import Numerals, is_missing

# The days are how Python and pandas write a length of time.
_ELAPSED = re.compile(r"(?:(\d{1,4}) days?,? )?(\d{1,9}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_STARTS_WITH_CLOCK = re.compile(r"\d\d?:\d\d")
_MIDNIGHT = re.compile(r"[ T]+0?0:00(?::00(?:\.0+)?)?$")
_ROUNDED = re.compile(r"\d[.,]?\d{0,6}E\+(09|1\d)")
_SPREADSHEET_ORIGIN = date(1899, 12, 30)
# Since 1970, seconds have 10 digits, milliseconds 13, and so on.
_EPOCH_UNITS = (1, 10**3, 10**6, 10**9)


class Clock:
    """Holds a file to one kind of time, since two kinds have no common origin."""

    def __init__(self, conventions: Conventions, numerals: Numerals, notes: Notes) -> None:
        self._conventions = conventions
        self._numerals = numerals
        self._notes = notes
        self._kind: str | None = None
        self._last_s = 0.0

    def seconds(self, record: dict[str, Any], layout: Layout) -> float:
        if not layout.times:
            raise Flaw(
                f"the row has no time (found {listed(record) or 'nothing'}). Add timestamp "
                "(seconds, or a date and time) or timestamp_ms, or pass the file as --dataset."
            )
        key = layout.times[0]
        value = record[key]
        if is_missing(value):
            raise Flaw(f"{key!r} is empty. Give every row of a trace a time.")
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
            raise Flaw(
                f"{key!r} is {shown(value)} ({kind}), but earlier rows hold {self._kind}. "
                "Write all times alike."
            )
        if kind == "times of day" and seconds < self._last_s - DAY_S / 2:
            raise Flaw(f"{key!r} seems to pass midnight at {value}. Add the dates.")
        self._last_s = seconds
        return seconds

    def _from_number(
        self, key: str, number: float, record: dict[str, Any], layout: Layout
    ) -> tuple[str, float]:
        value = record[key]
        if isinstance(value, str) and _ROUNDED.fullmatch(value):
            raise Flaw(f"{key!r} is {value}, as a spreadsheet rounds it. Save it with all digits.")
        per_s = TIMES[layout.names[key]]
        if per_s is None and number >= 10**11 and expand_compact(str(number)):
            return self._from_text(key, str(number), record, layout)
        if per_s in (None, 1) and number >= 10**9:
            per_s = next((unit for unit in _EPOCH_UNITS if 0.1 <= number / unit / 1e9 < 10), None)
            if per_s is None:
                raise _unreadable(key, value)
        per_s = per_s or self._unnamed_unit(key, layout)
        if per_s < 1 / 3600:
            day = self._day(key, record, layout) if number < 1 else None
            start = self._moment(key, day)[1] if day else 0
            return "days", round(start + number * DAY_S, 3)
        seconds = number / per_s
        return "dates" if seconds >= 10**8 else "offsets", seconds

    def _unnamed_unit(self, key: str, layout: Layout) -> float:
        per_s = self._conventions.per_s
        if per_s == 1 and layout.names[key] == "timestamp" and "parentchatid" not in layout.keys:
            if "hashids" in layout.keys:
                raise Flaw(
                    f"hash_ids suggests that {key!r} is in milliseconds, but the first row has "
                    "none. Name it timestamp_ms or timestamp_s."
                )
            if "inputlength" in layout.keys:
                self._notes.of_file(
                    f"{key!r} was read as seconds. Name it timestamp_ms if it holds milliseconds"
                )
        return per_s

    def _from_text(
        self, key: str, text: str, record: dict[str, Any], layout: Layout
    ) -> tuple[str, float]:
        if _STARTS_WITH_CLOCK.match(text) and (day := self._day(key, record, layout)):
            text = f"{day} {text}"
        elif elapsed := _ELAPSED.fullmatch(text):
            minutes = (int(elapsed[1] or 0) * 24 + int(elapsed[2])) * 60 + int(elapsed[3])
            return "times of day", minutes * 60 + float(elapsed[4].replace(",", "."))
        kind, seconds = self._moment(key, text)
        if (kind, seconds) == (self._kind, self._last_s) and lacks_seconds(text):
            raise Flaw(
                f"{key!r} is {shown(text)} again, without seconds, so these requests would all be "
                "sent at once. Save the times in full, such as yyyy-mm-dd hh:mm:ss.000."
            )
        return kind, seconds

    def _day(self, key: str, record: dict[str, Any], layout: Layout) -> str | None:
        """What the column `date` holds, if the time of day is in another."""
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


def _unreadable(key: str, value: Any) -> Flaw:
    return Flaw(
        f"{key!r} is {shown(value)}, which is not a whole time, or does not agree with the other "
        "rows. Write seconds, or a date and time like 2024-01-31 14:05:09.250."
    )
