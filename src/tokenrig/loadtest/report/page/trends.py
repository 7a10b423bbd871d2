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
from tokenrig.loadtest.report.page.chart import (
    BASELINE_STYLE,
    THIS_RUN_STYLE,
    Chart,
    Colour,
    RunStyle,
    Series,
    rounded,
)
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
    runs = {
        THIS_RUN_STYLE: result,
        **({BASELINE_STYLE: baseline} if baseline and baseline.levels else {}),
    }
    return overlaid_trends(runs) if any(level.requests.ok for level in result.levels) else []


def overlaid_trends(runs: Mapping[RunStyle, Result]) -> list[Chart]:
    if sum(len(run.levels) for run in runs.values()) < 2:
        return []
    rate_metric = throughput(*runs.values())
    charts = [_time_chart(metric, rate_metric, runs) for metric in SUMMARY_TIMES]
    return [chart for chart in (_throughput_chart(rate_metric, runs), *charts) if chart.series]


def ttft_parts_chart(result: Result) -> Chart | None:
    series = []
    for metric, colour in zip(TTFT_PARTS, cycle(_PART_COLOURS)):
        name = metric.short_label.capitalize()
        parts = zip(_unique_names(result), map(metric.of, _shown_levels(result)), strict=True)
        if means := {level: part.mean for level, part in parts if part}:
            series.append(Series(name, "stack", list(means), rounded([*means.values()]), colour))
    title, note = "Before the first token", "Queue and prefill are the server's own timings."
    if any(level.ttft_rest_ms for level in result.levels):
        title, note = "Where TTFT goes", f"{note} The rest is the network and the API."
    return Chart("ttft-parts", title, "", "mean ms", series, note) if series else None


def _unique_names(result: Result) -> list[str]:
    """Bars of the same name would be piled on each other."""
    names = list(map(level_name, _shown_levels(result)))
    return [
        f"{name} ({names[:place].count(name) + 1})" if name in names[:place] else name
        for place, name in enumerate(names)
    ]


def _shown_levels(result: Result) -> list[Level]:
    return [result.levels[index] for index in result.representative_levels()]


def in_order_of_load(levels: Sequence[Level]) -> list[Level]:
    return sorted(levels, key=lambda level: level.concurrency or level.rate or 0)


def _throughput_chart(rate_metric: RateMetric, runs: Mapping[RunStyle, Result]) -> Chart:
    closed = bool(next(iter(runs.values())).settings.concurrency)
    series = []
    for (name, colour, _), run in runs.items():
        points = [
            (load, value, level_name(level))
            for level in in_order_of_load(_shown_levels(run))
            if (load := level.concurrency if closed else level.rate)
            and (value := rate_metric.of(level)) is not None
        ]
        if points:
            x, y, names = zip(*points, strict=True)
            series.append(Series(name, "line", rounded(x), rounded(y), colour, hints=list(names)))
    load_title = "users" if closed else "requests/s asked for"
    return Chart(
        "throughput", "Throughput against load", load_title, rate_metric.label.lower(), series
    )


def _time_chart(
    metric: TimeMetric, rate_metric: RateMetric, runs: Mapping[RunStyle, Result]
) -> Chart:
    series = []
    for style, run in runs.items():
        levels = [
            level
            for level in in_order_of_load(_shown_levels(run))
            if metric.of(level) and rate_metric.of(level) is not None
        ]
        if not levels:
            continue
        x, names = rounded([rate_metric.of(v) or 0 for v in levels]), [*map(level_name, levels)]
        for statistic in ("p50", "p95"):
            y = rounded([getattr(metric.of(level), statistic) for level in levels])
            tail = statistic == "p95"
            if style is THIS_RUN_STYLE:
                labels = _spaced_labels(names, x, y) if tail else []
                colour: Colour = "tail" if tail else "main"
                series.append(Series(statistic, "line", x, y, colour, tail, names, labels))
            else:
                name = f"{style.name} {statistic}"
                series.append(Series(name, "line", x, y, style.colour, tail, names))
    title = f"{metric.label} against throughput"
    return Chart(f"trend-{metric.name}", title, rate_metric.label.lower(), metric.unit, series)


def _spaced_labels(names: list[str], x: list[float], y: list[float]) -> list[str]:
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
