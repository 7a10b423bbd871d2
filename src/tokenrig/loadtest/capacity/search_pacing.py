"""How long a level must last for its verdict to mean something."""

import math

from tokenrig.loadtest.capacity import quota
from tokenrig.loadtest.capacity.document import Quota
from tokenrig.loadtest.capacity.early_stop import ALLOWED
from tokenrig.loadtest.capacity.quota import Demand
from tokenrig.loadtest.capacity.verdict import demand
from tokenrig.loadtest.result import Level, Settings
from tokenrig.loadtest.slo import Slo, read_slos

# In the times of a request: enough to get past the opening burst, or to see a queue grow.
_ROUNDS_OF_USERS, _ROUNDS_AT_A_RATE = 3, 5
_FEWEST_AT_A_RATE = 12
# The rate that this many random arrivals come to is usually within 5% of the one asked for.
_FEWEST_AT_RANDOM = 400
_MOST_STRETCH = 3
_PAST_THE_WINDOW = 1.1
_FAR_FROM_THE_QUOTA = 0.5


def requests_to_show(slo: Slo) -> int:
    """With fewer, a single request is more than the share that it allows."""
    allowed = ALLOWED.get(slo.statistic, 0) if slo.statistic else slo.bound / 100
    return math.ceil(1 / allowed) if allowed and slo.metric != "chunk_gap" else 1


def expected(settings: Settings, load: float, like: Level | None) -> Demand | None:
    """`like` is an earlier level, whose requests are taken to be typical."""
    if like is None or (known := demand(settings, like)) is None:
        return None
    scale = load / (like.concurrency or like.rate or 1)
    return known._replace(requests_per_s=known.requests_per_s * scale)


def may_meet(limits: Quota | None, asked: Demand | None) -> bool:
    taken = quota.share(limits, asked)
    return limits is not None and (taken is None or taken[0] >= _FAR_FROM_THE_QUOTA)


def duration_s(
    settings: Settings, load: float, like: Level | None, *, repeat: bool, for_quota: bool
) -> float:
    ramp_s = settings.ramp_s or 0
    asked_s = (settings.duration_s or 0) - ramp_s
    least_s = [asked_s, _PAST_THE_WINDOW * quota.WINDOW_S * for_quota]
    if like and like.latency_ms and (asked := expected(settings, load, like)):
        request_s = like.latency_ms.p50 / 1000
        requests = max(map(requests_to_show, read_slos(settings.slo))) if repeat else 0
        if settings.rate:
            random = settings.arrival != "constant"
            requests = max(requests, _FEWEST_AT_RANDOM if random else _FEWEST_AT_A_RATE)
            few_s = min(_FEWEST_AT_A_RATE / load, _FEWEST_AT_A_RATE * request_s)
            least_s += [_ROUNDS_AT_A_RATE * request_s, few_s]
        else:
            least_s.append(_ROUNDS_OF_USERS * load / asked.requests_per_s)
        least_s.append(min(requests / asked.requests_per_s, _MOST_STRETCH * asked_s))
    return round(ramp_s + max(least_s), 3)
