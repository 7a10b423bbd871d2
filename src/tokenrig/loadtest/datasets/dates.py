"""Dates and times of day, however they are spelled."""

import functools
import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta, timezone
from typing import Literal

Order = Literal["dmy", "mdy", "ymd"]
ORDERS: tuple[Order, ...] = ("dmy", "mdy", "ymd")

_EPOCH = datetime(1970, 1, 1)
_LONGEST = 100
_UNORDERED = re.compile(r"(?<![\d:./-])(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d/-]|\.\d)")
# The lengths leave out times since 1970, which have 10, 13, 16 or 19 digits.
_COMPACT = re.compile(r"((?:19|20)\d{6})[-_ T]?(\d{4})(?:(\d\d)(?:[.,](\d+)|(\d{3}|\d{6}))?)?")
_CLOCK = re.compile(r"(?<!\d)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d:]|[.,]\d)")
# dateutil reads GMT+1 as POSIX does, as an hour behind, and knows no zone's name in brackets.
_ZONE_WORDS = re.compile(r"(?:GMT|UTC)(?=[+-])|[(\[].*[)\]]$")
_DOTTED_HALF = re.compile(r"\b([ap])\. ?m\b\.?", re.IGNORECASE)
_EAST_ASIAN = str.maketrans("年月日", "-- ")
# Two days with nothing in common. What a text leaves out is taken from them, and so differs.
_DEFAULTS = (_EPOCH, datetime(1972, 3, 3))
_LONGER_THAN_A_TRACE = timedelta(days=300)


def read_moment(text: str, order: Order) -> tuple[str, float] | None:
    """The kind of time, and the seconds from that kind's origin. None for what is not a time."""
    if len(text) > _LONGEST:
        return None
    try:
        return _since_1970(datetime.fromisoformat(expand_compact(text) or text))
    except ValueError:
        pass
    # dateutil is slow, so it is asked only once for each hour of a trace.
    if not (clock := _CLOCK.search(text)):
        return _read_hour(text, "", order) if ":" not in text else None
    before, after = text[: clock.start()], text[clock.end() :]
    # A bare 17:03 may be hours and minutes, or minutes and seconds.
    if not (before or after or clock[3]):
        return None
    hour = _read_hour(before.rstrip(":_-"), f"{clock[1]}:00:00{after}", order)
    seconds = int(clock[2]) * 60 + float((clock[3] or "0").replace(",", "."))
    return hour and (hour[0], hour[1] + seconds)


def expand_compact(text: str) -> str | None:
    """Turns 20240131140559 into ISO 8601."""
    if match := _COMPACT.fullmatch(text):
        return f"{match[1]}T{match[2]}{match[3] or '00'}.{match[4] or match[5] or 0}"
    return None


def lacks_seconds(text: str) -> bool:
    if clock := _CLOCK.search(text):
        return clock[3] is None
    return not re.search(r"\d{6}T?\d{6}|[-_ T]\d{6}", text)


def unordered_date(text: str) -> str | None:
    """A date such as 01/02/2024, whose meaning depends on the country."""
    match = _UNORDERED.search(text[:_LONGEST])
    return match[0] if match else None


def possible_orders(text: str) -> set[Order]:
    """For what `unordered_date` gave."""
    return {order for order in ORDERS if _date(text, order)}


def choose_order(dates: Iterable[str], possible: set[Order]) -> Order | None:
    """None if the orders that fit all the dates would put different gaps between them."""
    texts = list(dates)
    # Wherever dates are written with dots, the day comes first.
    if "dmy" in possible and all("." in text for text in texts):
        possible = possible - {"mdy"}
    gaps: dict[Order, tuple[timedelta, ...]] = {}
    for order in filter(possible.__contains__, ORDERS):
        days = [day for text in texts if (day := _date(text, order))]
        first = min(days)
        gaps[order] = tuple(day - first for day in days)
    # Taking a year of two digits for the day, or the reverse, puts a year between two days.
    likely = {order: each for order, each in gaps.items() if max(each) < _LONGER_THAN_A_TRACE}
    gaps = likely or gaps
    return next(iter(gaps)) if len(set(gaps.values())) == 1 else None


def _date(text: str, order: Order) -> date | None:
    numbers = re.findall(r"\d+", text)
    year, month, day = (numbers[order.index(part)] for part in "ymd")
    try:
        return date(int(year) + (2000 if len(year) == 2 else 0), int(month), int(day))
    except ValueError:
        return None


@functools.lru_cache(maxsize=1024)
def _read_hour(day: str, hour: str, order: Order) -> tuple[str, float] | None:
    from dateutil.parser import parse

    text = f"{day.translate(_EAST_ASIAN)} {hour}"
    text = _DOTTED_HALF.sub(r"\1m", _ZONE_WORDS.sub("", text))
    # dateutil would choose for each date anew, taking 13/01 one way and 01/13 the other.
    if unordered := unordered_date(text):
        if not (meant := _date(unordered, order)):
            return None
        text = text.replace(unordered, meant.isoformat())
    names: list[str] = []

    def zone(name: str | None, offset: int | None) -> timezone | None:
        """Names such as CST stand for several zones, but within one zone the gaps are right."""
        if offset is None and name:
            names.append(name)
        return None if offset is None else timezone(timedelta(seconds=offset))

    try:
        moment, other = (parse(text, default=default, tzinfos=zone) for default in _DEFAULTS)
    except (ValueError, ArithmeticError):
        return None
    kind, seconds = _since_1970(moment)
    if moment == other:
        return f"dates in {names[0]}" if names else kind, seconds
    dateless = (moment.date(), other.date()) == tuple(default.date() for default in _DEFAULTS)
    return ("times of day", seconds) if dateless and hour else None


def _since_1970(moment: datetime) -> tuple[str, float]:
    if moment.tzinfo:
        return "dates", (moment - _EPOCH.replace(tzinfo=UTC)).total_seconds()
    return "dates with no time zone", (moment - _EPOCH).total_seconds()
