"""Gathers what a page shows of each level, and of each cause of failure."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.report.page.chart import Chart
from tokenrig.loadtest.report.page.formatting import level_name
from tokenrig.loadtest.report.page.histograms import histogram_charts
from tokenrig.loadtest.report.page.incidents import Example, Incidents
from tokenrig.loadtest.report.page.timelines import timeline_charts
from tokenrig.loadtest.result import Level, Result


class LevelView(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    index: int
    name: str
    level: Level
    # None until its digest is made.
    incidents: Incidents | None
    histograms: list[Chart]
    timelines: list[Chart]


class Cause(msgspec.Struct, frozen=True):
    name: str
    count: int
    # How often it came in each level or warm-up.
    places: list[tuple[str, int]]
    # With the index of its level.
    example: tuple[int, Example] | None


def level_view(
    result: Result,
    index: int,
    incidents: Incidents | None,
    samples: Samples | None,
    baseline: Samples | None = None,
) -> LevelView:
    """Without `samples` it has no charts. `baseline` is another run's level, drawn behind."""
    level, name = result.levels[index], f"level-{index}"
    repeat = result.search and any(each.label == level.label for each in result.levels[:index])
    return LevelView(
        id=name,
        index=index,
        name=f"{level_name(level)}, again" if repeat else level_name(level),
        level=level,
        incidents=incidents,
        histograms=histogram_charts(name, samples, baseline) if samples else [],
        timelines=timeline_charts(name, samples, baseline) if samples else [],
    )


def in_reading_order(result: Result, views: Sequence[LevelView]) -> list[LevelView]:
    """Sorts a search's levels by load, since the order in which it tried them hides the trend."""
    if result.search is None:
        return list(views)
    return sorted(views, key=lambda view: view.level.concurrency or view.level.rate or 0)


def causes(views: Sequence[LevelView]) -> list[Cause]:
    """The causes of failed requests, the most common first."""
    places = [
        place
        for view in views
        for place in (
            (
                f"the warm-up for {view.level.label}",
                view.incidents.warmup_errors if view.incidents else {},
            ),
            (view.level.label, view.level.errors),
        )
    ]
    examples = {
        cause: (view.index, example)
        for view in reversed(views)
        if view.incidents
        for cause, example in view.incidents.examples.items()
    }
    totals = sum((Counter(errors) for _, errors in places), Counter[str]())
    return [
        Cause(
            name,
            count,
            [(place, errors[name]) for place, errors in places if name in errors],
            examples.get(name),
        )
        for name, count in totals.most_common()
    ]
