"""Parses dates and times of day in their many spellings."""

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
# The lengths are chosen not to match Unix timestamps, which have 10, 13, 16 or 19 digits.
_COMPACT = re.compile(r"((?:19|20)\d{6})[-_ T]?(\d{4})(?:(\d\d)(?:[.,](\d+)|(\d{3}|\d{6}))?)?")
_CLOCK = re.compile(r"(?<!\d)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d:]|[.,]\d)")
_MONTH = r"[^\W\d_]{3,9}"
_DAY = (
    rf"(?:{_MONTH},? )?(?:\d{{8}}|\d{{4}}[-/._ 年](?:\d\d?|{_MONTH})[-/._ 月]\d\d?日?"
    rf"|(?:\d\d?[-/. ]+(?:\d\d?|{_MONTH})|{_MONTH}[-/. ]+\d\d?)[-/., ]+(?:\d{{4}}|\d\d))"
)
# File names, some databases and some countries write times with separators other than colons. After
# a dash, two or four digits may be a time zone, so only three, six or nine are a fraction.
_OTHER_CLOCK = re.compile(
    rf"(?P<day>{_DAY})[-_T, ]+(?P<hour>\d\d?)(?P<mark>[-._])(?P<minute>\d\d)"
    r"(?:(?P=mark)(?P<second>\d\d)(?:[.,](?P<part>\d+)|[-_](?P<thousandths>(?:\d{3}){1,3}))?)?"
    r"(?P<words>(?: ?[A-Za-z][A-Za-z.]*){0,2})(?:(?P<zone> ?[+-]\d\d)[-:._]?(?P<rest>\d\d))?"
)
_BARE_CLOCK = re.compile(r"([01]?\d|2[0-3])([-._])([0-5]\d)\2([0-5]\d(?:[.,]\d+)?(?: ?[AP]M)?)")
# `fromisoformat` would read the 05 of 14-05 as a time zone, and the 09 of 14:05.09 as a fraction of
# a second.
_NOT_QUITE_ISO = re.compile(r"\d{4}-?\d\d-?\d\d\D\d\d(?:[-.,]|:?\d\d[.,]|\d\d-\d\d$)")
# These are removed because dateutil reads GMT+1 as an hour behind UTC, as POSIX does, and can't
# read a zone's name in brackets.
_ZONE_WORDS = re.compile(r"(?:GMT|UTC)(?=[+-])|[(\[].*[)\]]$")
_DOTTED_HALF = re.compile(r"\b([ap])\. ?m\b\.?", re.IGNORECASE)
_EAST_ASIAN = str.maketrans("年月日", "-- ")
# dateutil fills in missing parts from a default date. Parsing with two defaults that have nothing
# in common shows which parts were missing.
_DEFAULTS = (_EPOCH, datetime(1972, 3, 3))
_LONGER_THAN_A_TRACE = timedelta(days=300)
# A duration. Python and pandas write long ones with a number of days in front.
_ELAPSED = re.compile(r"(?:(\d{1,4}) days?,? )?(\d{1,9}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
# Unix timestamps have 10 digits in seconds, 13 in milliseconds, and so on.
_EPOCH_UNITS = (1, 10**3, 10**6, 10**9)


def read_moment(text: str, order: Order) -> tuple[str, float] | None:
    """Returns the kind of time and the seconds since that kind's origin, or None if not a time."""
    if len(text) > _LONGEST:
        return None
    text = _with_colons(text)
    if _NOT_QUITE_ISO.match(text):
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


def elapsed_seconds(text: str) -> float | None:
    if not (match := _ELAPSED.fullmatch(text)):
        return None
    minutes = (int(match[1] or 0) * 24 + int(match[2])) * 60 + int(match[3])
    return minutes * 60 + float(match[4].replace(",", "."))


def since_1970_unit(number: float) -> int | None:
    """The units per second of a Unix timestamp, judged by its size."""
    return next((unit for unit in _EPOCH_UNITS if 0.1 <= number / unit / 1e9 < 10), None)


def _with_colons(text: str) -> str:
    """Turns 2024-01-31T14-05-09 into 2024-01-31 14:05:09, and leaves other text as it is."""
    match = _OTHER_CLOCK.fullmatch(text[:_LONGEST].strip())
    if not match or (match["mark"] == "-" and not match["second"]):
        return text
    part = match["part"] or match["thousandths"]
    clock = ":".join(filter(None, match.group("hour", "minute", "second")))
    zone = f"{match['zone']}:{match['rest']}" if match["zone"] else ""
    day = match["day"].replace("_", "-")
    return f"{day} {clock}{f'.{part}' if part else ''}{match['words']}{zone}"


def bare_clock(text: str) -> str | None:
    """Turns 14.05.09 into 14:05:09. Without more context, the same text could also be a date."""
    match = _BARE_CLOCK.fullmatch(text.strip())
    return ":".join(match.group(1, 3, 4)) if match else None


def expand_compact(text: str) -> str | None:
    """Turns 20240131140559 into ISO 8601."""
    if match := _COMPACT.fullmatch(text):
        return f"{match[1]}T{match[2]}{match[3] or '00'}.{match[4] or match[5] or 0}"
    return None


def lacks_seconds(text: str) -> bool:
    if clock := _CLOCK.search(_with_colons(text)):
        return clock[3] is None
    return not re.search(r"\d{6}T?\d{6}|[-_ T]\d{6}", text)


def unordered_date(text: str) -> str | None:
    """Finds a date such as 01/02/2024, whose meaning depends on the country."""
    match = _UNORDERED.search(_with_colons(text)[:_LONGEST])
    return match[0] if match else None


def possible_orders(text: str) -> set[Order]:
    """The orders in which a date that `unordered_date` returned is valid."""
    return {order for order in ORDERS if _date(text, order)}


def choose_order(dates: Iterable[str], possible: set[Order]) -> Order | None:
    """Picks an order that fits all the dates, or None if the choice would change their gaps."""
    texts = list(dates)
    # Wherever dates are written with dots, the day comes first.
    if "dmy" in possible and all("." in text for text in texts):
        possible = possible - {"mdy"}
    gaps: dict[Order, tuple[timedelta, ...]] = {}
    for order in filter(possible.__contains__, ORDERS):
        days = [day for text in texts if (day := _date(text, order))]
        first = min(days)
        gaps[order] = tuple(day - first for day in days)
    # Mistaking a two-digit year for the day, or the reverse, puts consecutive days a year apart.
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
    # dateutil would choose the order anew for each date, reading 13/01 one way and 01/13 the other.
    if unordered := unordered_date(text):
        if not (meant := _date(unordered, order)):
            return None
        text = text.replace(unordered, meant.isoformat())
    names: list[str] = []

    def zone(name: str | None, offset: int | None) -> timezone | None:
        """Notes a name such as CST without resolving it, since several zones share it.

        Within one zone, the gaps between times are right anyway.
        """
        if offset is None and name:
            names.append(name)
        return None if offset is None else timezone(timedelta(seconds=offset))

    try:
        moment, other = (parse(text, default=default, tzinfos=zone) for default in _DEFAULTS)
    except (ValueError, ArithmeticError):
        return None
    # dateutil was given a whole hour or no time, so it must have misread some other number to find
    # anything more.
    stray = moment.minute or moment.second or moment.microsecond
    if stray or (not hour and (moment.hour or moment.tzinfo)) or not (read := _since_1970(moment)):
        return None
    kind, seconds = read
    if moment == other:
        return f"dates in {names[0]}" if names else kind, seconds
    dateless = (moment.date(), other.date()) == tuple(default.date() for default in _DEFAULTS)
    return ("times of day", seconds) if dateless and hour else None


def _since_1970(moment: datetime) -> tuple[str, float] | None:
    """None if no time zone has this offset, which is then some other number after a dash."""
    if moment.tzinfo:
        offset = moment.tzinfo.utcoffset(moment) or timedelta()
        if offset % timedelta(minutes=15) or abs(offset) > timedelta(hours=14):
            return None
        return "dates", (moment - _EPOCH.replace(tzinfo=UTC)).total_seconds()
    return "dates with no time zone", (moment - _EPOCH).total_seconds()
