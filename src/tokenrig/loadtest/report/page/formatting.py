"""Formats numbers, times and names for the HTML pages."""

from datetime import UTC, datetime

from tokenrig.loadtest.result import Level

DASH = "–"


def format_number(value: float | None, unit: str = "") -> str:
    """Three significant digits, or the whole number if it has more."""
    if value is None:
        return DASH
    size = abs(value)
    if value % 1 == 0 or size >= 99.95:
        text = f"{value:z,.0f}"
    elif size < 0.001:
        text = f"{value:.1g}"
    else:
        text = f"{value:#.3g}"
    return text + unit.replace(" ", "\N{NO-BREAK SPACE}")


def percent(share: float | None) -> str:
    return format_number(None if share is None else 100.0 * share, "%")


def format_duration(seconds: float | None) -> str:
    if seconds is None or seconds < 120:
        return format_number(seconds, " s")
    return (
        format_number(seconds / 60, " min")
        if seconds < 7200
        else format_number(seconds / 3600, " h")
    )


def moment(stamp: str) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def clipped(text: str | None, longest: int) -> str:
    if not text:
        return DASH
    return text if len(text) <= longest else f"{text[:longest]}… ({len(text):,} characters)"


def level_name(level: Level) -> str:
    return "Trace" if level.concurrency is None and level.rate is None else level.label
