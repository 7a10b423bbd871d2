"""What a reader must know before trusting a comparison."""

from collections.abc import Iterator, Sequence

from tokenrig.loadtest.capacity.summary_text import headline
from tokenrig.loadtest.metrics.blocks import FEWEST_BLOCKS, FEWEST_REQUESTS
from tokenrig.loadtest.metrics.comparison import ERROR_SHARE, TITLES, Change, Difference, LevelPair
from tokenrig.loadtest.model_names import measured_model, other_models
from tokenrig.loadtest.result import Level, Result

_LIKE_LENGTHS = 1.1
# What is under test, how it is reached, and how its replies are counted or judged. Every other
# setting shapes the load, so one that is added later counts without being listed.
_BESIDE_THE_WORKLOAD = (
    *("url", "model", "header_names", "proxy", "reasoning_model", "usage", "tokenizer"),
    *("timeout_s", "idle_timeout_s", "max_total_tokens", "processes", "ray", "nodes"),
)


def differences(a: Result, b: Result) -> list[Difference]:
    """Runs have a seed each unless told otherwise, so that one is left out."""
    # The loads that searches tried are their findings.
    unasked = ("seed", "concurrency", "rate") if a.search and b.search else ("seed",)
    of_a, of_b = a.to_dict()["settings"], b.to_dict()["settings"]
    return [
        Difference(name, value, of_b[name])
        for name, value in of_a.items()
        if name not in unasked and value != of_b[name]
    ]


def workload_differences(a: Result, b: Result) -> list[Difference]:
    """What the server was asked to do differently, so that its figures can't be held to A's."""
    ignored = set(_BESIDE_THE_WORKLOAD)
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


def error_shares(changes: Sequence[Change]) -> tuple[float, float]:
    """A's and B's, with their empty replies."""
    return next(((c.a, c.b) for c in changes if c.figure == ERROR_SHARE), (0, 0))


def mostly_failed(errors: float, *, beside: float) -> bool:
    """Whether a level with that share of errors has under half of the other's successes."""
    return 2 * (1 - errors) < 1 - beside


def caveats(a: Result, b: Result, pairs: Sequence[LevelPair], other: str) -> Iterator[str]:
    """`other` is the letter that B goes by."""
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
        if alone := [run.levels[i].label for i in run.telling_levels() if i not in paired]:
            yield f"Not compared, since only {letter} has that load: {', '.join(alone)}."
    for pair in pairs:
        for caveat in _of_pair(a.levels[pair.a_level], b.levels[pair.b_level], pair, other):
            yield f"At {pair.label}, {caveat}"


def _of_pair(a: Level, b: Level, pair: LevelPair, other: str) -> Iterator[str]:
    if (a.concurrency, a.rate) != (b.concurrency, b.rate):
        yield "the loads differ, so the changes are the load's as well as the server's."
    of_a, of_b = error_shares(pair.changes)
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
        if mostly_failed(errors, beside=beside):
            yield f"most requests of {letter} failed, so times that favour it are left out."
            return
    compared = {change.figure for change in pair.changes}
    for figure, title in TITLES.items():
        had = [getattr(level, figure, None) is not None for level in (a, b)]
        if any(had) and figure not in compared:
            lacks = f"only {'A' if had[0] else other} has it"
            yield f"{title} is not compared: {'the SLOs differ' if all(had) else lacks}."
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
        elif max(lengths) > _LIKE_LENGTHS * min(lengths):
            yield (
                f"replies had {lengths[0]:.0f} tokens on average in A and {lengths[1]:.0f} in "
                f"{other}, which itself changes latency and requests a second."
            )
