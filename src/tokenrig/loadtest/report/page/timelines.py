"""One level over time, in a bounded number of periods and points."""

import math
from collections.abc import Iterator, Mapping

import numpy

from tokenrig.loadtest.metrics.definitions import LATENCY, TTFT
from tokenrig.loadtest.metrics.distributions import Floats, Integers, defined
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.report.page.chart import (
    BASELINE_STYLE,
    THIS_RUN_STYLE,
    Chart,
    Colour,
    RunStyle,
    Series,
    rounded,
)

_MOST_PERIODS = 240
_ROUND_PERIODS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_MOST_POINTS = 1000
_STRETCHES = 100
_OVERLAID = {
    "output_tokens": ("Output tokens a second", "tokens/s"),
    "succeeded": ("Successful requests a second", "requests/s"),
    "failed": ("Failed requests a second", "requests/s"),
    "active_users": ("Requests in flight", "requests, on average"),
}


class _TimeAxis:
    """The periods and the unit that a level's charts share."""

    def __init__(self, longest_s: float) -> None:
        least = math.ceil(longest_s / _MOST_PERIODS)
        self.period_s = next((period for period in _ROUND_PERIODS_S if period >= least), least)
        units = ((3600, "hours"), (60, "minutes"))
        self.unit_s, unit = next((u for u in units if longest_s > 5 * u[0]), (1, "seconds"))
        self.title = f"{unit} into the level"
        self.note = f"Means over {self.period_s:,} s." if self.period_s > 1 else None

    def steps(self, name: str, samples: Samples, series: str, colour: Colour) -> Series:
        duration = samples.duration_s or 1
        # A last period under half as long joins the one before, or it would be mostly noise.
        starts = numpy.arange(max(1, round(duration / self.period_s))) * self.period_s
        edges = numpy.append(starts, duration)
        sums = numpy.add.reduceat(samples.timeline.series()[series], starts)
        x, y = rounded(edges / self.unit_s), rounded((sums / numpy.diff(edges)).round(6))
        return Series(name, "steps", x, y, colour)


def timeline_charts(prefix: str, samples: Samples, baseline: Samples | None) -> list[Chart]:
    if not samples.duration_s:
        return []
    if baseline and not baseline.duration_s:
        baseline = None
    axis = _TimeAxis(max(run.duration_s or 0 for run in (samples, baseline) if run))

    def chart(
        series: str, title: str, unit: str, name: str = THIS_RUN_STYLE.name, *more: Series
    ) -> Chart:
        drawn = [axis.steps(name, samples, series, "main"), *more]
        if baseline and (series not in baseline.ok or _has(baseline, series)):
            drawn.append(axis.steps(BASELINE_STYLE.name, baseline, series, "baseline"))
        return Chart(f"{prefix}-{series}", title, axis.title, unit, drawn, axis.note)

    charts = []
    if _has(samples, "output_tokens"):
        charts.append(chart("output_tokens", "Output tokens a second", "tokens/s"))
    elif _has(samples, "input_tokens"):
        charts.append(chart("input_tokens", "Input tokens a second", "tokens/s"))
    failed = [axis.steps("Failed", samples, "failed", "bad")] if samples.outcomes.errors else []
    charts.append(chart("succeeded", "Requests ended a second", "requests/s", "Succeeded", *failed))
    charts.append(chart("active_users", "Requests in flight", "requests, on average"))
    runs = {THIS_RUN_STYLE: samples, **({BASELINE_STYLE: baseline} if baseline else {})}
    return [*charts, *_request_scatter(prefix, axis, runs)]


def overlaid_timelines(prefix: str, levels: Mapping[RunStyle, Samples]) -> list[Chart]:
    """Draws several runs together. Each run has a line in every chart for which it has data."""
    runs = {style: samples for style, samples in levels.items() if samples.duration_s}
    if not runs:
        return []
    axis, charts = _TimeAxis(max(run.duration_s or 0 for run in runs.values())), []
    for series, (title, unit) in _OVERLAID.items():
        drawn = [
            axis.steps(style.name, run, series, style.colour)
            for style, run in runs.items()
            if series not in run.ok or _has(run, series)
        ]
        if any(any(each.y) for each in drawn):
            charts.append(Chart(f"{prefix}-{series}", title, axis.title, unit, drawn, axis.note))
    return [*charts, *_request_scatter(prefix, axis, runs)]


def _has(samples: Samples, column: str) -> bool:
    return bool(defined(samples.ok[column]).any())


def _request_scatter(
    prefix: str, axis: _TimeAxis, runs: Mapping[RunStyle, Samples]
) -> Iterator[Chart]:
    metric = TTFT if _has(next(iter(runs.values())), TTFT.name) else LATENCY
    series, thinned = [], []
    for (name, colour, possessive), run in runs.items():
        if not _has(run, metric.name):
            continue
        times = metric.values(run)
        known = ~numpy.isnan(times)
        starts, values = run.ok["start_s"][known] - run.timeline.origin_s, times[known]
        kept = thinned_places(values)
        x = rounded(starts[kept] / axis.unit_s)
        series.append(Series(name, "points", x, rounded(values[kept].round(3)), colour))
        if len(kept) < len(values):
            thinned.append(f"{len(kept):,} of {possessive}{len(values):,}")
    note = (
        f"A sample of {' and '.join(thinned)} requests. It keeps the slowest and the fastest of "
        "every stretch, so extremes look more common than they were."
    )
    if series:
        title = f"{metric.label} of each request, by its start"
        yield Chart(f"{prefix}-each", title, axis.title, "ms", series, note if thinned else None)


def thinned_places(values: Floats) -> Integers:
    """The indexes of the values to draw: a random sample, plus the extremes of each stretch."""
    places = numpy.arange(len(values))
    if len(values) <= _MOST_POINTS:
        return places
    extremes = [
        stretch[pick(values[stretch])]
        for stretch in numpy.array_split(places, _STRETCHES)
        for pick in (numpy.argmin, numpy.argmax)
    ]
    # Even steps could keep time with a pattern in the requests, such as one slow user.
    others = numpy.random.default_rng(0).choice(places, _MOST_POINTS - len(extremes), replace=False)
    return numpy.union1d(extremes, others)
