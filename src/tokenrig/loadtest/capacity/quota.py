"""Per-minute quotas: recognizes one in replies, and computes how much of it a load uses."""

import math
import re
import time
from typing import NamedTuple

from tokenrig.loadtest.capacity.document import Cause, Quota
from tokenrig.protocol.retry_after import parse_retry_after
from tokenrig.store.records import Record

WINDOW_S = 60.0

_HEADERS = ("x-ratelimit-limit-{}", "anthropic-ratelimit-{}-limit")
_PER_MINUTE = re.compile(r"per.min|/min|\b[rt]pm\b|rate.?limit", re.I)
_OF_TOKENS = re.compile(r"\btpm\b|tokens?.(per|rate)|tokens/", re.I)
_OF_REQUESTS = re.compile(r"\brpm\b|(requests?|calls?).(per|rate)|requests/", re.I)
# A 429 that asks for a wait at least this long is treated as a quota. A server with a full queue
# asks for a shorter wait.
_QUOTA_PAUSE_S = 5


class Demand(NamedTuple):
    """The request rate and size that a load produces if nothing is refused."""

    requests_per_s: float
    tokens_per_request: float


def stated(record: Record) -> Quota | None:
    """The limits that a reply's headers state, if any."""
    headers = record.transcript.headers if record.transcript else {}

    def limit(unit: str) -> int | None:
        counts = (_count(headers.get(name.format(unit), "")) for name in _HEADERS)
        return next(filter(None, counts), None)

    quota = Quota(limit("requests"), limit("tokens"))
    return quota if quota.requests or quota.tokens else None


def refusal(record: Record) -> Cause | None:
    """Which quota caused a 429. None for any other reply, and for a 429 from a busy server."""
    if record.http_status != 429:
        return None
    said = record.detail or ""
    if _OF_TOKENS.search(said):
        return "tokens_quota"
    if _OF_REQUESTS.search(said):
        return "requests_quota"
    headers = record.transcript.headers if record.transcript else {}
    long_pause = math.ceil(parse_retry_after(headers.get, time.time()) or 0) >= _QUOTA_PAUSE_S
    return "quota" if long_pause or _PER_MINUTE.search(said) else None


def share(quota: Quota | None, demand: Demand | None) -> tuple[float, Cause] | None:
    """The largest fraction of a stated limit that the demand takes, and which limit that is."""
    if quota is None or demand is None:
        return None
    requests = demand.requests_per_s * WINDOW_S
    shares: list[tuple[float, Cause]] = []
    if quota.requests:
        shares.append((requests / quota.requests, "requests_quota"))
    if quota.tokens and demand.tokens_per_request:
        shares.append((requests * demand.tokens_per_request / quota.tokens, "tokens_quota"))
    return max(shares, default=None)


def _count(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,15}", text := text.strip()) else 0
