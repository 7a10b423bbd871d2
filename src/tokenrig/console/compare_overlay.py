"""Several runs against the first: the verdicts, and charts that hold them all."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Annotated

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.metrics.compare import compare_all
from tokenrig.loadtest.metrics.comparison import Comparison
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.report.page.chart import Chart, Colour, Look
from tokenrig.loadtest.report.page.histograms import overlaid_histograms
from tokenrig.loadtest.report.page.timelines import overlaid_timelines
from tokenrig.loadtest.report.page.trends import overlaid_trends
from tokenrig.loadtest.result import Result

_COLOURS: tuple[Colour, ...] = ("baseline", "main", "tail", "third", "fourth")
LOOKS = [
    Look(letter, colour, f"{letter}’s ")
    for letter, colour in zip(ascii_uppercase, _COLOURS, strict=False)
]


class Overlay(msgspec.Struct, frozen=True, kw_only=True):
    runs: Annotated[list[Result], Meta(description="Notes and charts call them A, B, C.")]
    comparisons: Annotated[list[Comparison], Meta(description="Each later run against A.")]
    trends: list[Chart]
    level: Annotated[
        int | None, Meta(description="A's level that the charts below show. Null if none pairs.")
    ]
    distributions: list[Chart]
    timelines: list[Chart]


def overlay(digests: Digests, runs: Sequence[Result], level: int | None) -> Overlay:
    """Without `level`, it takes the last one at which a run is worse, or else the last."""
    comparisons = compare_all(digests, runs)
    pairs = [pair for comparison in comparisons for pair in comparison.levels]
    paired = sorted({pair.a_level for pair in pairs})
    if level is None:
        worse = [p.a_level for p in pairs if any(c.verdict == "worse" for c in p.changes)]
        level = max(worse or paired, default=None)
    elif level not in paired:
        remedy = f"Those are {', '.join(map(str, paired))}." if paired else "Leave it out."
        raise InvalidInput(f"Level {level} is not one that the runs share. {remedy}", param="level")
    samples = {
        look: digests.samples(run, pair.b_level)
        for look, run, comparison in zip(LOOKS[1:], runs[1:], comparisons, strict=False)
        for pair in comparison.levels
        if pair.a_level == level
    }
    if level is not None:
        samples = {LOOKS[0]: digests.samples(runs[0], level), **samples}
    measured = {look: run for look, run in zip(LOOKS, runs, strict=False) if run.levels}
    sweeps = any(len(run.levels) > 1 for run in runs)
    # Runs of one level each have a trend between them if their loads differ.
    loads = {(each.concurrency, each.rate) for run in runs for each in run.levels}
    return Overlay(
        runs=list(runs),
        comparisons=comparisons,
        trends=overlaid_trends(measured) if sweeps or len(loads) > 1 else [],
        level=level,
        distributions=overlaid_histograms("spread", samples),
        timelines=overlaid_timelines("time", samples),
    )
