"""Charts across a run's levels. They need only the result."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenrig.loadtest.report.page.chart import BEHIND, OWN, Chart, Colour, Look, Series, rounded
from tokenrig.loadtest.report.page.formatting import TIMES, level_name
from tokenrig.loadtest.result import Level, Result

_TTFT_PARTS: tuple[tuple[str, str, Colour], ...] = (
    ("queue_ms", "Queue", "tail"),
    ("prefill_ms", "Prefill", "main"),
    ("ttft_rest_ms", "The rest", "third"),
)
# As a share of the chart's width.
_ROOM_FOR_A_LABEL = 0.21


class Throughput(NamedTuple):
    field: str
    unit: str

    def of(self, level: Level) -> float | None:
        value: float | None = getattr(level, self.field)
        return value


def throughput(*results: Result) -> Throughput:
    """Tokens, if every run counted some."""
    if all(any(level.output_tokens for level in result.levels) for result in results):
        return Throughput("output_tokens_per_s", "output tokens/s")
    return Throughput("requests_per_s", "requests/s")


def trend_charts(result: Result, baseline: Result | None = None) -> list[Chart]:
    runs = {OWN: result, **({BEHIND: baseline} if baseline and baseline.levels else {})}
    return overlaid_trends(runs) if any(level.requests.ok for level in result.levels) else []


def overlaid_trends(runs: Mapping[Look, Result]) -> list[Chart]:
    if sum(len(run.levels) for run in runs.values()) < 2:
        return []
    measure = throughput(*runs.values())
    charts = [_against(metric, measure, runs) for metric in ("ttft_ms", "tpot_ms", "latency_ms")]
    return [chart for chart in (_by_load(measure, runs), *charts) if chart.series]


def ttft_parts_chart(result: Result) -> Chart | None:
    series = []
    for field, name, colour in _TTFT_PARTS:
        parts = zip(
            _unique_names(result), (getattr(x, field) for x in telling(result)), strict=True
        )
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


def _by_load(measure: Throughput, runs: Mapping[Look, Result]) -> Chart:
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
    return Chart("throughput", "Throughput against load", load_title, measure.unit, series)


def _against(metric: str, measure: Throughput, runs: Mapping[Look, Result]) -> Chart:
    series = []
    for look, run in runs.items():
        levels = [
            level
            for level in in_order_of_load(telling(run))
            if getattr(level, metric) and measure.of(level) is not None
        ]
        if not levels:
            continue
        x, names = rounded([getattr(v, measure.field) for v in levels]), [*map(level_name, levels)]
        for statistic in ("p50", "p95"):
            y = rounded([getattr(getattr(level, metric), statistic) for level in levels])
            tail = statistic == "p95"
            if look is OWN:
                labels = _spaced(names, x, y) if tail else []
                colour: Colour = "tail" if tail else "main"
                series.append(Series(statistic, "line", x, y, colour, tail, names, labels))
            else:
                name = f"{look.name} {statistic}"
                series.append(Series(name, "line", x, y, look.colour, tail, names))
    title = f"{TIMES[metric]} against throughput"
    return Chart(f"trend-{metric}", title, measure.unit, "ms", series)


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
