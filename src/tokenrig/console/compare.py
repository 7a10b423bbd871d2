"""The page and the call that compare several runs with the first."""

from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Annotated, NamedTuple
from urllib.parse import urlencode

import msgspec
from msgspec import Meta

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.queue.visible_runs import VisibleRuns
from tokenrig.console.rendering import Page
from tokenrig.console.route import RequestSchema, Route
from tokenrig.console.runs.digest_backfill import DigestBackfill
from tokenrig.core.errors import InvalidInput, Unavailable
from tokenrig.loadtest.metrics.compare import compare_all
from tokenrig.loadtest.metrics.comparison_document import Change, Comparison, LevelPair
from tokenrig.loadtest.metrics.definitions import COMPARED, ERROR_SHARE, Metric
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.report.page.chart import Chart, Colour, RunStyle
from tokenrig.loadtest.report.page.facts import label, values_of
from tokenrig.loadtest.report.page.formatting import format_number, level_name, percent
from tokenrig.loadtest.report.page.histograms import overlaid_histograms
from tokenrig.loadtest.report.page.timelines import overlaid_timelines
from tokenrig.loadtest.report.page.trends import overlaid_trends
from tokenrig.loadtest.result import Result, Settings

_COLOURS: tuple[Colour, ...] = ("baseline", "main", "tail", "third", "fourth")
STYLES = [
    RunStyle(letter, colour, f"{letter}’s ")
    for letter, colour in zip(ascii_uppercase, _COLOURS, strict=False)
]

VERDICTS = {
    "worse": "worse",
    "better": "better",
    "noise": "no clear difference",
    "too_few_samples": "too few requests",
}

_OFFERED = 20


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
        style: digests.samples(run, pair.b_level)
        for style, run, comparison in zip(STYLES[1:], runs[1:], comparisons, strict=False)
        for pair in comparison.levels
        if pair.a_level == level
    }
    if level is not None:
        samples = {STYLES[0]: digests.samples(runs[0], level), **samples}
    measured = {style: run for style, run in zip(STYLES, runs, strict=False) if run.levels}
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


class Cell(NamedTuple):
    value: str
    verdict: str
    change: str | None
    interval: str | None


class Row(NamedTuple):
    title: str
    baseline: str
    # None for a run that lacks the metric or the level.
    cells: list[Cell | None]


class Tab(NamedTuple):
    level: int
    name: str
    worse: int


def change_rows(overlay: Overlay) -> list[Row]:
    columns = [
        {
            (change.metric, change.statistic or ""): change
            for pair in comparison.levels
            if pair.a_level == overlay.level
            for change in pair.changes
        }
        for comparison in overlay.comparisons
    ]
    any_change = {key: change for column in columns for key, change in column.items()}
    return [
        Row(
            f"{key[0].label.removesuffix('/s')} {key[1]}".strip(),
            _amount(key[0], any_change[key].a),
            [_cell(column[key]) if key in column else None for column in columns],
        )
        for key in sorted(any_change, key=lambda key: (COMPARED.index(key[0]), key[1]))
    ]


def level_tabs(overlay: Overlay) -> list[Tab]:
    pairs = [pair for comparison in overlay.comparisons for pair in comparison.levels]
    return [
        Tab(index, level_name(level), tally(here)["worse"])
        for index, level in enumerate(overlay.runs[0].levels)
        if (here := [pair for pair in pairs if pair.a_level == index])
    ]


def tally(pairs: Iterable[LevelPair]) -> Counter[str]:
    return Counter(change.verdict for pair in pairs for change in pair.changes)


def differing_settings(overlay: Overlay) -> dict[str, list[str]]:
    names = {each.setting for comparison in overlay.comparisons for each in comparison.differences}
    return {label(n): values_of(overlay.runs, n) for n in Settings.__struct_fields__ if n in names}


def _cell(change: Change) -> Cell:
    by, interval = (None if text == "-" else text for text in change.cells()[2:4])
    return Cell(_amount(change.metric, change.b), change.verdict, by, interval)


def _amount(metric: Metric, value: float) -> str:
    return percent(value) if metric is ERROR_SHARE else format_number(value, f" {metric.unit}")


class Picked(RequestSchema, frozen=True):
    run: list[str] = []
    level: Annotated[int, Meta(description="The index of a level of the baseline.")] | None = None


class CompareRoutes:
    def __init__(self, context: ConsoleContext, backfill: DigestBackfill) -> None:
        self._backfill = backfill
        self._runs, self._digests = VisibleRuns(context), Digests(context.database)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/console/compare", self.compare_page, "user"),
            Route("GET", "/api/compare", self.compare_runs, "user"),
        ]

    def compare_runs(self, principal: Principal, query: Picked) -> Overlay:
        """Compare two to five runs with the first: changes with intervals, and overlaid charts."""
        runs = self._visible(principal, query)
        if len(runs) < 2:
            raise InvalidInput("Name two different runs or more: ?run=A&run=B.", param="run")
        if self._is_preparing(runs):
            busy = Unavailable(
                "A large run is being read for the first time. Ask again shortly.",
                code="run_preparing",
            )
            busy.retry_after = 2
            raise busy
        return overlay(self._digests, runs, query.level)

    def compare_page(self, principal: Principal, query: Picked) -> Page:
        runs = self._visible(principal, query)
        if len(runs) < 2:
            entries, _ = self._runs.listing(principal, limit=_OFFERED)
            others = [e.result for e in entries if e.result.levels and e.result.id not in query.run]
            return Page(
                "compare/choose.html", {"runs": runs, "others": others, "most": len(STYLES)}
            )
        if self._is_preparing(runs):
            return Page("compare/preparing.html")
        shown = overlay(self._digests, runs, query.level)
        context = {
            "overlay": shown,
            "styles": STYLES[: len(runs)],
            "tallies": [tally(comparison.levels) for comparison in shown.comparisons],
            "tabs": level_tabs(shown),
            "rows": change_rows(shown),
            "differing": differing_settings(shown),
            "notes": list(dict.fromkeys(n for each in shown.comparisons for n in each.notes)),
            "verdicts": VERDICTS,
            "address": _address,
        }
        return Page("compare/overlay.html", context)

    def _is_preparing(self, runs: list[Result]) -> bool:
        """A run whose digests can't be stored is read now instead, however long that takes."""
        pending = [run for run in runs if self._backfill.pending(run)]
        return not all(map(self._backfill.has_failed, pending))

    def _visible(self, principal: Principal, query: Picked) -> list[Result]:
        ids = list(dict.fromkeys(query.run))
        if len(ids) > len(STYLES):
            raise InvalidInput(
                f"At most {len(STYLES)} runs can be compared at once, and these are {len(ids)}. "
                "Choose fewer.",
                param="run",
            )
        return [self._runs.visible(principal, run_id).result for run_id in ids]


def _address(ids: list[str]) -> str:
    return f"/console/compare?{urlencode({'run': ids}, doseq=True)}"
