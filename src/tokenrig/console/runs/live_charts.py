"""Charts of a level that is still running. A refresh reads only new requests, and no chunks."""

import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy

from tokenrig.loadtest.metrics.distributions import Floats, Integers, defined
from tokenrig.loadtest.report.page.chart import THIS_RUN, Chart, Colour, Series, rounded
from tokenrig.loadtest.result import Result, Settings
from tokenrig.store.requests import RequestStore

_STORED = ("start_s", "elapsed_ms", "ttft_ms", "input_tokens", "output_tokens", "warmup")
_COLUMNS = (*_STORED, "succeeded", "failed")
_NOTHING: Floats = numpy.zeros((0, len(_COLUMNS)))
_MOST_PERIODS = 120
_MOST_WATCHED = 8
# A run is read at most this often, however many users watch it.
_FRESH_S = 0.5
_SLACK_S = 2


@dataclass(frozen=True)
class _Snapshot:
    rows: Floats
    charts: list[Chart]
    at: float


class LiveCharts:
    def __init__(self, requests: RequestStore) -> None:
        self._requests = requests
        self._snapshots: dict[tuple[str, int], _Snapshot] = {}
        self._lock = threading.Lock()

    def charts(self, result: Result) -> list[Chart]:
        key = (result.id, len(result.levels))
        with self._lock:
            snapshot = self._snapshots.pop(key, None)
            if snapshot is None or time.monotonic() - snapshot.at > _FRESH_S:
                rows = self._caught_up(*key, snapshot.rows if snapshot else _NOTHING)
                snapshot = _Snapshot(rows, live_charts(result.settings, rows), time.monotonic())
            self._snapshots[key] = snapshot
            if len(self._snapshots) > _MOST_WATCHED:
                del self._snapshots[next(iter(self._snapshots))]
        return snapshot.charts

    def _caught_up(self, run_id: str, level: int, known: Floats) -> Floats:
        """Returns `known` with the requests that have been stored since.

        Requests are stored when they end, so a new one may have started long ago. The search goes
        further back until the database has as many earlier requests as `known` does.
        """
        starts, elapsed_ms = known.T[:2]
        back_s = _SLACK_S + (float(numpy.median(elapsed_ms)) / 500 if len(known) else 0)
        while (since := float(starts.max(initial=0)) - back_s) > 0:
            if self._requests.count_before(run_id, level, since) == (starts < since).sum():
                break
            back_s *= 4
        new = self._requests.numbers_since(run_id, level, since, _STORED)
        return numpy.vstack([known[starts < since], numpy.array(new, float) if new else _NOTHING])


def live_charts(settings: Settings, rows: Floats = _NOTHING) -> list[Chart]:
    of = dict(zip(_COLUMNS, rows[rows[:, _COLUMNS.index("warmup")] == 0].T, strict=True))
    ends = of["start_s"] + of["elapsed_ms"] / 1000 - of["start_s"].min(initial=math.inf)
    duration = float(ends.max(initial=0))
    # Users often end together, so periods shorter than a request would be spikes and zeros.
    typical_s = float(numpy.median(of["elapsed_ms"])) / 1000 if len(ends) else 0
    period = max(1, math.ceil(duration / _MOST_PERIODS), int(min(typical_s + 0.5, duration / 2)))
    # The last period is still filling, and would look like a collapse.
    count = int(duration // period)
    periods, edges = (ends // period).astype(numpy.int64), numpy.arange(count + 1) * period
    good = of["succeeded"] == 1

    def rate(name: str, amounts: Floats, colour: Colour = "main") -> Series:
        sums = numpy.bincount(periods, numpy.nan_to_num(amounts), count)[:count]
        return Series(
            name, "steps", rounded(edges if count else []), rounded(sums / period), colour
        )

    def chart(name: str, title: str, unit: str, *series: Series) -> Chart:
        return Chart(f"live-{name}", title, "seconds into the level", unit, list(series))

    side = "input" if settings.endpoint == "embeddings" else "output"
    tokens = rate(THIS_RUN, of[f"{side}_tokens"] * good)
    ended = rate("Succeeded", of["succeeded"]), rate("Failed", of["failed"], "bad")
    times = {"ttft_ms": "TTFT"} if settings.stream else {}
    return [
        chart("tokens", f"{side.capitalize()} tokens a second", "tokens/s", tokens),
        chart("requests", "Requests ended a second", "requests/s", *ended),
        *(
            chart(name, title, "ms", *_percentiles(of[name][good], periods[good], period))
            for name, title in (times | {"elapsed_ms": "Latency"}).items()
        ),
    ]


def _percentiles(values: Floats, periods: Integers, period_s: int) -> Iterator[Series]:
    seen = numpy.unique(periods[~numpy.isnan(values)])
    found = [numpy.percentile(defined(values[periods == each]), (50, 95)) for each in seen]
    medians, tails = numpy.array(found).reshape(-1, 2).T
    x = rounded((seen + 0.5) * period_s)
    yield Series("p50", "curve", x, rounded(medians))
    yield Series("p95", "curve", x, rounded(tails), "tail")
