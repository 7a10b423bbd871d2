"""Describes a capacity search in words, for the terminal, web pages and notifications."""

from collections.abc import Iterator

from tokenrig.loadtest.capacity.bisection import LEAST_RATE
from tokenrig.loadtest.capacity.document import Capacity, Cause, Probe
from tokenrig.loadtest.result import describe_load

_CAUSES: dict[Cause, str] = {
    "slo": "an SLO was missed",
    "queue": "the queue kept growing",
    "requests_quota": "the quota on requests a minute was the limit",
    "tokens_quota": "the quota on tokens a minute was the limit",
    "quota": "a quota was the limit",
    "tester": "the tester itself was the limit",
}


def load_name(capacity: Capacity, load: float) -> str:
    return describe_load(*((int(load), None) if capacity.by == "concurrency" else (None, load)))


def headline(capacity: Capacity) -> str:
    """The answer in two or three words."""
    if capacity.load is None:
        return "none" if capacity.finished else "unknown"
    at_least = not capacity.finished or capacity.limit in ("max", "tester")
    return f"{'at least ' * at_least}{load_name(capacity, capacity.load)}"


def verdict(probe: Probe | None) -> str:
    if probe is None or probe.passed is None:
        return "not judged"
    if probe.passed:
        return "passed, apart from the opening burst" if probe.burst_excused else "passed"
    why = f"missed {probe.slo}" if probe.cause == "slo" else _CAUSES[probe.cause or "slo"]
    return f"{'left early' if probe.left_early else 'failed'}: {why}"


def summary(capacity: Capacity, *, evenly: bool) -> str:
    return " ".join([*_answer(capacity, evenly), *_limit(capacity), *_per_minute(capacity)])


def _answer(capacity: Capacity, evenly: bool) -> Iterator[str]:
    if capacity.load is not None:
        name = load_name(capacity, capacity.load) + ", evenly spaced," * evenly
        repeat = "confirmed by a repeat" if capacity.confirmed else "not confirmed by a repeat"
        yield f"{name} met the SLOs, {repeat}."
    elif not capacity.finished:
        yield "No load has met the SLOs."
    elif capacity.by == "concurrency" and capacity.lowest_failed == 1:
        yield "Even one user misses the SLOs."
    elif capacity.probes[-1].alone:
        yield "Even one request at a time misses the SLOs."
    else:
        lowest = capacity.lowest_failed == LEAST_RATE
        yield f"No load met the SLOs{', however low' * lowest}."


def _limit(capacity: Capacity) -> Iterator[str]:
    if capacity.limit == "max":
        yield "That is the --max of the search, so the endpoint may hold more."
    elif capacity.limit and capacity.lowest_failed:
        why = f"{capacity.slo} gave way first" if capacity.limit == "slo" else None
        yield f"At {load_name(capacity, capacity.lowest_failed)}, {why or _CAUSES[capacity.limit]}."
        if capacity.limit == "tester":
            yield "The endpoint may hold more: give more --processes, or use a larger machine."
        elif "quota" in capacity.limit and capacity.by == "concurrency" and not capacity.load:
            yield "A search by rate can go lower."
    if not capacity.finished:
        yield "The search has not come to its end, so the capacity may be higher."


def _per_minute(capacity: Capacity) -> Iterator[str]:
    limits = capacity.quota
    pairs = {
        "requests": (capacity.requests_per_min, limits and limits.requests),
        "tokens": (capacity.tokens_per_min, limits and limits.tokens),
    }
    served = [f"{n:,.{int(n < 100)}f} {unit}" for unit, (n, _) in pairs.items() if n]
    if served:
        yield f"It served {' and '.join(served)} a minute."
    if stated := [f"{n:,} {unit}" for unit, (_, n) in pairs.items() if n]:
        yield f"Its stated quota is {' and '.join(stated)} a minute."
