"""Charts across a run's levels. They need only the result."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle

from tokenrig.loadtest.metrics.definitions import (
    REQUEST_RATE,
    SUMMARY_TIMES,
    TOKEN_RATE,
    TTFT_PARTS,
    RateMetric,
    TimeMetric,
)
from tokenrig.loadtest.report.page.chart import BEHIND, OWN, Chart, Colour, Look, Series, rounded
from tokenrig.loadtest.report.page.formatting import level_name
from tokenrig.loadtest.result import Level, Result

_PART_COLOURS: tuple[Colour, ...] = ("tail", "main", "third", "fourth", "fifth")
# As a share of the chart's width.
_ROOM_FOR_A_LABEL = 0.21


def throughput(*results: Result) -> RateMetric:
    """Output tokens a second if every run counted some, and otherwise requests a second."""
    counted = all(any(level.output_tokens for level in result.levels) for result in results)
    return TOKEN_RATE if counted else REQUEST_RATE


def trend_charts(result: Result, baseline: Result | None = None) -> list[Chart]:
    runs = {OWN: result, **({BEHIND: baseline} if baseline and baseline.levels else {})}
    return overlaid_trends(runs) if any(level.requests.ok for level in result.levels) else []


def overlaid_trends(runs: Mapping[Look, Result]) -> list[Chart]:
    if sum(len(run.levels) for run in runs.values()) < 2:
        return []
    measure = throughput(*runs.values())
    charts = [_against(metric, measure, runs) for metric in SUMMARY_TIMES]
    return [chart for chart in (_by_load(measure, runs), *charts) if chart.series]


def ttft_parts_chart(result: Result) -> Chart | None:
    series = []
    for metric, colour in zip(TTFT_PARTS, cycle(_PART_COLOURS)):
        name = metric.short_label.capitalize()
        parts = zip(_unique_names(result), map(metric.of, telling(result)), strict=True)
        if means := {level: part.mean for level, part in parts if part}:
            series.append(Series(name, "stack", list(means), rounded([*means.values()]), colour))
    title, note = "Before the first token", "Queue and prefill are the server's own timings."
    if any(level.ttft_rest_ms for level in result.levels):
        title, note = "Where TTFT goes", f"{note} The rest is the network and the API."
    return Chart("ttft-parts", title, "", "mean ms", series, note) if series else None


def _unique_names(result: Result) -> list[str]:
    """Bars of the same name would be piled on each other."""
    names = list(map(level_name, telling(result)))
    return [
        f"{name} ({names[:place].count(name) + 1})" if name in names[:place] else name
        for place, name in enumerate(names)
    ]


def telling(result: Result) -> list[Level]:
    return [result.levels[index] for index in result.telling_levels()]


def in_order_of_load(levels: Sequence[Level]) -> list[Level]:
    return sorted(levels, key=lambda level: level.concurrency or level.rate or 0)


def _by_load(measure: RateMetric, runs: Mapping[Look, Result]) -> Chart:
    closed = bool(next(iter(runs.values())).settings.concurrency)
    series = []
    for (name, colour, _), run in runs.items():
        points = [
            (load, value, level_name(level))
            for level in in_order_of_load(telling(run))
            if (load := level.concurrency if closed else level.rate)
            and (value := measure.of(level)) is not None
        ]
        if points:
            x, y, names = zip(*points, strict=True)
            series.append(Series(name, "line", rounded(x), rounded(y), colour, hints=list(names)))
    load_title = "users" if closed else "requests/s asked for"
    return Chart("throughput", "Throughput against load", load_title, measure.label.lower(), series)


def _against(metric: TimeMetric, measure: RateMetric, runs: Mapping[Look, Result]) -> Chart:
    series = []
    for look, run in runs.items():
        levels = [
            level
            for level in in_order_of_load(telling(run))
            if metric.of(level) and measure.of(level) is not None
        ]
        if not levels:
            continue
        x, names = rounded([measure.of(v) or 0 for v in levels]), [*map(level_name, levels)]
        for statistic in ("p50", "p95"):
            y = rounded([getattr(metric.of(level), statistic) for level in levels])
            tail = statistic == "p95"
            if look is OWN:
                labels = _spaced(names, x, y) if tail else []
                colour: Colour = "tail" if tail else "main"
                series.append(Series(statistic, "line", x, y, colour, tail, names, labels))
            else:
                name = f"{look.name} {statistic}"
                series.append(Series(name, "line", x, y, look.colour, tail, names))
    title = f"{metric.label} against throughput"
    return Chart(f"trend-{metric.name}", title, measure.label.lower(), metric.unit, series)


def _spaced(names: list[str], x: list[float], y: list[float]) -> list[str]:
    """Leaves out the names that would overlap, as they do where a server is saturated."""
    width, height = max(x) or 1, max(y) or 1
    taken: list[tuple[float, float]] = []
    labels = [""] * len(names)
    for place in reversed(range(len(names))):
        spot = (x[place] / width, 1.5 * y[place] / height)
        if all(math.dist(spot, other) > _ROOM_FOR_A_LABEL for other in taken):
            taken.append(spot)
            labels[place] = names[place]
    return labels
