"""Histograms of one level's times, each with a fixed number of bins."""

import math
from collections.abc import Mapping, Sequence

import numpy

from tokenrig.loadtest.metrics.definitions import PAGE_TIMES
from tokenrig.loadtest.metrics.distributions import Counted, Floats, counted_distribution
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.report.page.chart import (
    BASELINE_STYLE,
    THIS_RUN_STYLE,
    Chart,
    Mark,
    RunStyle,
    Series,
    rounded,
)
from tokenrig.loadtest.report.page.formatting import format_number

_BINS = 40


def histogram_charts(prefix: str, samples: Samples, baseline: Samples | None) -> list[Chart]:
    return overlaid_histograms(
        prefix, {THIS_RUN_STYLE: samples, **({BASELINE_STYLE: baseline} if baseline else {})}
    )


def overlaid_histograms(prefix: str, levels: Mapping[RunStyle, Samples]) -> list[Chart]:
    charts = []
    # Three sets of bars would hide each other.
    mark: Mark = "bars" if len(levels) < 3 else "outline"
    for metric in (each for each in PAGE_TIMES if each.compared):
        noun = "gaps" if metric.over_gaps else "requests"
        runs = {style: samples.value_counts(metric) for style, samples in levels.items()}
        if runs := {style: run for style, run in runs.items() if len(run[0])}:
            edges = _edges(list(runs.values()))
            series = [_bars(style, mark, run, edges, noun) for style, run in runs.items()]
            note = _left_out(runs, edges[-1], noun)
            name, y_title = f"{prefix}-{metric.name}", f"% of {noun}"
            charts.append(Chart(name, metric.label, metric.unit, y_title, series, note))
    return charts


def _edges(runs: Sequence[Counted]) -> Floats:
    """Bin edges for all runs. They end soon after p99, or one outlier would flatten the rest."""
    spreads = [spread for run in runs if (spread := counted_distribution(*run))]
    low = min(float(values[0]) for values, _ in runs)
    highest = max(float(values[-1]) for values, _ in runs)
    p99 = max(spread.p99 for spread in spreads)
    high = min(highest, p99 + max(p99 - low, p99 / 10) / 2)
    if high - low <= high / 100:
        margin = high / 20 or 0.5
        low, high = max(0, low - margin), high + margin
    return numpy.linspace(low, high, _BINS + 1)


def _bars(style: RunStyle, mark: Mark, run: Counted, edges: Floats, noun: str) -> Series:
    values, counts = run
    binned, _ = numpy.histogram(values, edges, weights=counts)
    digits = max(0, 1 - math.floor(math.log10(edges[1] - edges[0])))
    hints = [
        f"{low:,.{digits}f} to {high:,.{digits}f} ms: {count:,} of {counts.sum():,} {noun}"
        for low, high, count in zip(edges[:-1], edges[1:], binned, strict=True)
    ]
    middles, shares = rounded((edges[:-1] + edges[1:]) / 2), rounded(100 * binned / counts.sum())
    return Series(style.name, mark, middles, shares, style.colour, hints=hints)


def _left_out(runs: dict[RunStyle, Counted], end: float, noun: str) -> str | None:
    parts = [
        f"{counts[values > end].sum():,} of {style.possessive}"
        f"{counts.sum():,} {noun}, up to {format_number(values[-1], ' ms')}"
        for style, (values, counts) in runs.items()
        if values[-1] > end
    ]
    return f"Beyond the right edge: {'; '.join(parts)}." if parts else None
