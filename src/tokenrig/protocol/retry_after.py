"""How long a server asks its client to wait: the `Retry-After` and `retry-after-ms` headers."""

import math
from collections.abc import Callable
from datetime import UTC


def parse_retry_after(header: Callable[[str], str | None], now: float) -> float | None:
    """The wait in seconds, or None if the reply names no usable one.

    `header` looks up one of the reply's headers by its lower-case name. A date is measured from
    the reply's own `Date`, since the server's clock may differ from ours, or else from `now`.
    """
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            wait = float(header(name) or "") / per_second
        except ValueError:
            continue
        if 0 <= wait < math.inf:
            return wait
    until = _timestamp(header("retry-after"))
    return None if until is None else max(0, until - (_timestamp(header("date")) or now))


def _timestamp(http_date: str | None) -> float | None:
    if not http_date:
        return None
    # Few servers send a date, and this import would slow the start of every sender.
    from email.utils import parsedate_to_datetime

    try:
        moment = parsedate_to_datetime(http_date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
