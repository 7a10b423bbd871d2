"""What the levels so far come to. It is stored after each, so a search that is killed has it."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tokenrig.loadtest.capacity.bisection import MOST_LEVELS, bracket, next_load
from tokenrig.loadtest.capacity.document import Capacity, Probe
from tokenrig.loadtest.capacity.search_pacing import requests_to_show
from tokenrig.loadtest.capacity.summary_text import summary
from tokenrig.loadtest.capacity.verdict import demand
from tokenrig.loadtest.result import Level, Settings
from tokenrig.loadtest.slo import read_slos


def conclude(search: Capacity, probes: Sequence[Probe]) -> Capacity:
    low, high, confirmed = bracket(probes)
    latest = {p.load: index for index, p in enumerate(probes) if p.passed is not None}
    failed = None if high is None else probes[latest[high]]
    return Capacity(
        concurrency=int(low) if low and search.by == "concurrency" else None,
        rate=float(low) if low and search.by == "rate" else None,
        by=search.by,
        max=search.max,
        lowest_failed=high,
        confirmed=confirmed,
        finished=len(probes) < MOST_LEVELS and next_load(probes, search.by, search.max) is None,
        limit=failed.cause if failed else "max" if low == search.max else None,
        slo=failed.slo if failed else None,
        level=None if low is None else latest[low],
        quota=search.quota,
        probes=list(probes),
    )


def described(capacity: Capacity, settings: Settings, levels: Sequence[Level]) -> Capacity:
    level = None if capacity.level is None else levels[capacity.level]
    if level and (asked := demand(settings, level)):
        # An open loop's own figure includes the wait for its last replies.
        served = asked.requests_per_s * level.requests.ok / level.requests.total
        per_min = 60 * (served if level.rate else level.requests_per_s or 0)
        tokens = per_min * asked.tokens_per_request
        capacity = replace(capacity, requests_per_min=per_min, tokens_per_min=tokens or None)
    return replace(capacity, summary=summary(capacity, evenly=settings.arrival == "constant"))


def doubts(capacity: Capacity, settings: Settings, levels: Sequence[Level]) -> Iterator[str]:
    if len(capacity.probes) >= MOST_LEVELS:
        yield (
            f"The search gave up after {MOST_LEVELS} levels, since their verdicts kept changing. "
            "Give a longer --duration."
        )
    if capacity.level is None:
        return
    level = levels[capacity.level]
    at = [probe.load == capacity.load and probe.passed for probe in capacity.probes]
    seen = sum(each.requests.total for each, same in zip(levels, at, strict=False) if same)
    if thin := [slo.text for slo in read_slos(settings.slo) if seen < requests_to_show(slo)]:
        yield (
            f"The answer rests on {seen} requests: too few to be sure of {' and '.join(thin)}. "
            "Give a longer --duration."
        )
    if capacity.probes[capacity.level].burst_excused:
        yield (
            f"At {level.label}, the SLOs were met only without each user's first request, since "
            "those all came at once. The level's own figures include them."
        )
