"""Compares two runs: what changed, and whether by more than noise."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from string import ascii_uppercase

from msgspec.structs import replace

from tokenrig.loadtest.capacity.summary_text import headline
from tokenrig.loadtest.history import History
from tokenrig.loadtest.metrics import estimates
from tokenrig.loadtest.metrics.comparison_document import (
    Change,
    Comparison,
    Difference,
    Judgement,
    LevelPair,
)
from tokenrig.loadtest.metrics.definitions import BY_NAME, COMPARED, ERROR_SHARE, GOODPUT
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.metrics.estimates import Estimate, Key, estimate
from tokenrig.loadtest.metrics.noise_blocks import FEWEST_BLOCKS, FEWEST_REQUESTS
from tokenrig.loadtest.model_names import (
    is_same_model,
    measured_model,
    other_models,
    same_models_answered,
)
from tokenrig.loadtest.result import Level, Result
from tokenrig.loadtest.slo import ERRORS, read_slos

_SIMILAR_LENGTH_RATIO = 1.1
# What is under test, how it is reached, and how its replies are counted or judged. Every other
# setting shapes the load, so one that is added later counts without being listed.
_NON_WORKLOAD_SETTINGS = (
    *("url", "model", "header_names", "proxy", "reasoning_model", "usage", "tokenizer"),
    *("timeout_s", "idle_timeout_s", "max_total_tokens", "processes", "ray", "nodes"),
)

# The chance that any interval of a comparison misses the truth. It is divided among the intervals,
# or two runs of the same server would differ in one metric or another more often than not.
_RISK = 0.05

_EstimatePairs = dict[Key, tuple[Estimate, Estimate]]
# Gives one run's estimates, from a level's index and whether its failures may have come in bursts.
_Estimates = Callable[[int, bool], dict[Key, Estimate]]


def differences(a: Result, b: Result) -> list[Difference]:
    """The settings that differ. The seed is left out, since by default each run has its own."""
    # A search chooses its own loads, so those are results and not settings.
    unasked = ("seed", "concurrency", "rate") if a.search and b.search else ("seed",)
    of_a, of_b = a.to_dict()["settings"], b.to_dict()["settings"]
    return [
        Difference(name, value, of_b[name])
        for name, value in of_a.items()
        if name not in unasked and value != of_b[name]
    ]


def workload_differences(a: Result, b: Result) -> list[Difference]:
    """The settings that gave the server different work, so that B can't be judged against A."""
    ignored = set(_NON_WORKLOAD_SETTINGS)
    if a.settings.dataset_digest and b.settings.dataset_digest:
        # The rows count, and not where their file lies.
        files = (name for name in ("dataset", "trace") if getattr(a.settings, name))
        ignored.update(name for name in files if getattr(b.settings, name))
    # In a search, the SLOs decide which loads are tried.
    if not (a.search and b.search) or set(a.settings.slo) == set(b.settings.slo):
        ignored.add("slo")
    found = [each for each in differences(a, b) if each.setting not in ignored]
    for name in ("by", "max"):
        of_a, of_b = (getattr(run.search, name, None) for run in (a, b))
        found += [Difference(f"capacity's {name}", of_a, of_b)] if of_a != of_b else []
    return found


def _error_shares(changes: Sequence[Change]) -> tuple[float, float]:
    """The share of errors in A and in B, counting empty replies as errors."""
    return next(((c.a, c.b) for c in changes if c.metric is ERROR_SHARE), (0, 0))


def _mostly_failed(errors: float, *, beside: float) -> bool:
    """Whether a level with that share of errors has under half of the other's successes."""
    return 2 * (1 - errors) < 1 - beside


def _caveats(a: Result, b: Result, pairs: Sequence[LevelPair], other: str) -> Iterator[str]:
    """Notes on what limits the comparison. `other` is the letter to call B by."""
    if a.id == b.id:
        yield f"A and {other} are the same run."
    for letter, run, paired in (
        ("A", a, {pair.a_level for pair in pairs}),
        (other, b, {pair.b_level for pair in pairs}),
    ):
        if run.search:
            yield f"{letter}'s capacity: {headline(run.search)}. {run.search.summary}"
        if other_models(run):
            yield f"{letter} measured {measured_model(run)}."
        if run.status != "completed":
            yield f"{letter} is not complete: its status is {run.status}."
        if alone := [run.levels[i].label for i in run.representative_levels() if i not in paired]:
            yield f"Not compared, since only {letter} has that load: {', '.join(alone)}."
    for pair in pairs:
        for caveat in _pair_caveats(a.levels[pair.a_level], b.levels[pair.b_level], pair, other):
            yield f"At {pair.label}, {caveat}"


def _pair_caveats(a: Level, b: Level, pair: LevelPair, other: str) -> Iterator[str]:
    if (a.concurrency, a.rate) != (b.concurrency, b.rate):
        yield "the loads differ, so the changes are the load's as well as the server's."
    of_a, of_b = _error_shares(pair.changes)
    for letter, level, errors in (("A", a, of_a), (other, b, of_b)):
        if level.client.limited:
            yield f"{letter} was limited by the tester: {level.client.reason}."
        if not level.requests.ok:
            yield f"no request of {letter} succeeded."
        elif errors > round(level.requests.failed / (level.requests.ok + level.requests.failed), 6):
            yield f"{letter} had empty replies, which count as errors and enter no rate or time."
    if not (a.requests.ok and b.requests.ok):
        return
    for letter, errors, beside in (("A", of_a, of_b), (other, of_b, of_a)):
        if _mostly_failed(errors, beside=beside):
            yield f"most requests of {letter} failed, so times that favour it are left out."
            return
    compared = {change.figure for change in pair.changes}
    for metric in COMPARED:
        had = [getattr(level, metric.name, None) is not None for level in (a, b)]
        if any(had) and metric.name not in compared:
            lacks = f"only {'A' if had[0] else other} has it"
            yield f"{metric.label} is not compared: {'the SLOs differ' if all(had) else lacks}."
    if all(change.verdict == "too_few_samples" for change in pair.changes):
        users = max(a.concurrency or 1, b.concurrency or 1)
        needed = max(FEWEST_REQUESTS, FEWEST_BLOCKS * users)
        yield f"a verdict needs at least {needed} requests in each run."
    if a.output_tokens and b.output_tokens:
        lengths = a.output_tokens / a.requests.ok, b.output_tokens / b.requests.ok
        if a.token_source != b.token_source:
            yield (
                f"A's tokens were counted from {a.token_source}, "
                f"and {other}'s from {b.token_source}."
            )
        elif max(lengths) > _SIMILAR_LENGTH_RATIO * min(lengths):
            yield (
                f"replies had {lengths[0]:.0f} tokens on average in A and {lengths[1]:.0f} in "
                f"{other}, which itself changes latency and requests a second."
            )


def compare(history: History, a: Result, b: Result) -> Comparison:
    """A is the baseline."""
    return compare_all(Digests(history.database, history.records), [a, b])[0]


def compare_all(digests: Digests, runs: Sequence[Result]) -> list[Comparison]:
    """Each later run against the first, as if it were the only one. Notes call them A, B, C."""
    a, of_a = runs[0], functools.cache(functools.partial(_estimates, digests, runs[0]))
    comparisons = []
    for letter, b in zip(ascii_uppercase[1:], runs[1:], strict=False):
        of_b = functools.partial(_estimates, digests, b)
        pairs = {pair: _shared_estimates(a, b, of_a, of_b, *pair) for pair in _paired_levels(a, b)}
        comparisons.append(_comparison(a, b, letter, pairs))
    return comparisons


def _comparison(
    a: Result, b: Result, letter: str, pairs: dict[tuple[int, int], _EstimatePairs]
) -> Comparison:
    judged = sum(all(e.bounds for e in both) for f in pairs.values() for both in f.values())
    levels = [
        LevelPair(
            label=" against ".join(dict.fromkeys((a.levels[i].label, b.levels[j].label))),
            a_level=i,
            b_level=j,
            changes=_account_for_failures(
                [_change(key, *both, _RISK / max(1, judged)) for key, both in shared.items()]
            ),
        )
        for (i, j), shared in pairs.items()
    ]
    notes = list(_caveats(a, b, levels, letter))
    return Comparison(a=a.id, b=b.id, levels=levels, differences=differences(a, b), notes=notes)


def _account_for_failures(changes: list[Change]) -> list[Change]:
    """A level whose requests mostly failed is the worse one, whatever the intervals say.

    Failures come quickly, so such a level is short, and its rates have intervals too wide to tell
    anything. Its times are those of the few requests that got through, to a server left idle.
    """
    a, b = _error_shares(changes)
    if _mostly_failed(b, beside=a):
        verdict: Judgement = "worse"
    elif _mostly_failed(a, beside=b):
        verdict = "better"
    else:
        return changes
    kept = []
    for change in changes:
        gain = change.b - change.a if change.metric.higher_is_better else change.a - change.b
        agrees = gain > 0 if verdict == "better" else gain < 0
        if change.statistic is None and agrees and change.verdict != verdict:
            kept.append(replace(change, low=None, high=None, verdict=verdict))
        elif change.statistic is None or agrees:
            kept.append(change)
    return kept


def failures(comparison: Comparison, b: Result, tolerance: float) -> list[str]:
    """Why --fail-on-regression fails: B is worse, or the runs can't show that it is not."""
    found = [] if b.status == "completed" else [f"B is not complete: its status is {b.status}."]
    found += [
        f"At {level.label}, no request of B succeeded."
        for level in b.levels
        if level.requests.total and not level.requests.ok and not b.search
    ]
    found += [
        f"At {level.label}, every reply of B was empty."
        for level in b.levels
        if level.requests.ok and level.per_request.characters and not level.characters
    ]
    if b.status == "completed" and (missing := b.unmeasured_loads()):
        found.append(f"B measured nothing at {', '.join(missing)}.")
    changes = [(pair, change) for pair in comparison.levels for change in pair.changes]
    for pair, change in changes:
        # A level may have become too slow to finish the requests that a verdict needs.
        unjudged = change.verdict == "too_few_samples" and change.statistic == "p50"
        worse = change.verdict == "worse" or (unjudged and change.b > change.a)
        if worse and abs(change.b - change.a) > tolerance * change.a:
            before, after, by, *_ = change.cells()
            size = "" if change.change is None else f" ({by})"
            size += ", in too few requests to rule out noise" if unjudged else ""
            found.append(f"At {pair.label}, {change.title} went from {before} to {after}{size}.")
    # A baseline with no successes has rates of zero, which anything would beat.
    if not any(c.statistic and c.verdict != "too_few_samples" for _, c in changes):
        found.append("No times could be compared. Repeat both runs alike, with more requests.")
    return found


def changed_model(a: Result, b: Result) -> list[str]:
    """B fails if both asked for one model, and the models that answered them differ."""
    asked_alike = is_same_model(a.settings.model or "", b.settings.model or "")
    if not asked_alike or same_models_answered(a, b):
        return []
    return [f"A measured {measured_model(a)}, but B measured {measured_model(b)}."]


def cut_by_cap(a: Result, b: Result) -> list[str]:
    """B fails if its cap on tokens left it far shorter than A, since queues take time to grow."""
    if not b.settings.max_total_tokens or b.search:
        return []
    pairs = ((a.levels[i], b.levels[j]) for i, j in _paired_levels(a, b))
    return [
        f"At {after.label}, B sent {after.requests.total:,} requests and A "
        f"{before.requests.total:,}. Raise B's --max-total-tokens."
        for before, after in pairs
        if 2 * after.requests.total < before.requests.total
        and 2 * (after.duration_s or 0) < (before.duration_s or 0)
    ]


def lost_capacity(a: Result, b: Result, tolerance: float) -> list[str]:
    """B fails if it is too far below A, and failed at a load that A held."""
    if not (a.search and b.search and a.search.by == b.search.by and a.search.load):
        return []
    fell = (b.search.load or 0) < (1 - tolerance) * a.search.load
    if fell and (b.search.lowest_failed or math.inf) <= a.search.load:
        return [f"The capacity went from {headline(a.search)} to {headline(b.search)}."]
    return []


def _paired_levels(a: Result, b: Result) -> Iterator[tuple[int, int]]:
    if len(a.settings.loads()) == len(b.settings.loads()) == len(a.levels) == len(b.levels) == 1:
        yield 0, 0
        return
    free = {j: (b.levels[j].concurrency, b.levels[j].rate) for j in b.representative_levels()}
    for i in a.representative_levels():
        level = a.levels[i]
        if same := [j for j, load in free.items() if load == (level.concurrency, level.rate)]:
            del free[same[0]]
            yield i, same[0]


def _estimates(digests: Digests, run: Result, index: int, bursts: bool) -> dict[Key, Estimate]:
    return estimate(run.settings, run.levels[index], digests.blocks(run, index), bursts=bursts)


def _shared_estimates(
    a: Result, b: Result, of_a: _Estimates, of_b: _Estimates, i: int, j: int
) -> _EstimatePairs:
    # Failures count as correlated only if both runs had some. Otherwise one long outage would be
    # taken for noise, even beside a run with no failure at all.
    bursts = bool(a.levels[i].requests.failed and b.levels[j].requests.failed)
    before, after = of_a(i, bursts), of_b(j, bursts)
    errors = [each.get((ERROR_SHARE.name, None)) for each in (before, after)]
    if not bursts and all(share and share.value for share in errors):
        # Empty replies are failures that the levels' counts don't show.
        before, after = of_a(i, True), of_b(j, True)
    if _goodput_bounds(a) != _goodput_bounds(b):
        after.pop((GOODPUT.name, None), None)
    return {key: (before[key], after[key]) for key in before if key in after}


def _goodput_bounds(run: Result) -> set[tuple[str, float]]:
    return {(slo.metric, slo.bound) for slo in read_slos(run.settings.slo) if slo.metric != ERRORS}


def _change(key: Key, a: Estimate, b: Estimate, risk: float) -> Change:
    name, statistic = key
    metric = BY_NAME[name]
    change: float | None = b.value - a.value
    if change and metric is not ERROR_SHARE:
        change = change / a.value if a.value else None
    low = high = None
    verdict: Judgement = "too_few_samples"
    if bounds := estimates.paired_bounds(a, b, risk):
        low, high = estimates.difference_interval(a.value, b.value, *bounds)
        # Rounded, since the same times summed in another order differ in their last bits.
        rose, fell = round(low, 9) > 0, round(high, 9) < 0
        good = rose if metric.higher_is_better else fell
        verdict = "better" if good else "worse" if rose or fell else "noise"
        if metric is not ERROR_SHARE and (low or high):
            low, high = (end - 1 for end in estimates.ratio_interval(a.value, b.value, *bounds))
    return Change(
        figure=name,
        statistic=statistic,
        a=round(a.value, 6),
        b=round(b.value, 6),
        change=_finite(change),
        low=_finite(low),
        high=_finite(high),
        verdict=verdict,
    )


def _finite(value: float | None) -> float | None:
    return None if value is None or math.isinf(value) else round(value, 6)
