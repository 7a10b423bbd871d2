"""The table of a load test's metrics: what each is called, and how it is computed.

A level's summary, SLOs, comparisons, exports, the terminal's tables and the HTML pages all read it.
To add a metric, add an entry to `TIMES` or `RATES`, and a field of the same name to `Level` in
`loadtest/result.py`, with a default of None. For a column in exports, add it to `RequestRow` too.

Reading an SLO needs this table before a run starts, so importing it must not import numpy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from tokenrig.loadtest.metrics.distributions import Floats
    from tokenrig.loadtest.metrics.samples import Samples
    from tokenrig.loadtest.result import Distribution, Level, Settings
    from tokenrig.store.records import Record


@dataclass(frozen=True, kw_only=True)
class Metric:
    # Its key in results and comparisons.
    name: str
    unit: str
    label: str
    # For the terminal's narrow tables, and for the middle of a sentence.
    short_label: str
    higher_is_better: bool = False
    # Whether it has a column in the table of levels, in the terminal and on the pages.
    in_summary: bool = False
    # Whether comparisons judge it. A time that they judge also has a histogram.
    compared: bool = False


@dataclass(frozen=True, kw_only=True)
class TimeMetric(Metric):
    """A time that each request has. A level reports its distribution."""

    unit: str = "ms"
    # The fields of `Record` that it comes from. Several need `compute`, which is given them in this
    # order, either as arrays or as one request's numbers, with NaN in place of None.
    fields: tuple[str, ...]
    compute: Callable[..., Any] | None = None
    # Whether requests that failed or were cancelled count too.
    of_every_request: bool = False
    # Whether its distribution is over all the gaps between chunks, and not over requests. `fields`
    # then gives the value by which a single request is judged.
    over_gaps: bool = False
    # Whether it runs from one chunk to another. Otherwise an SLO adds the request's start delay.
    between_chunks: bool = False
    part_of_ttft: bool = False
    # Whether an SLO can bound it, by its name without "_ms".
    in_slos: bool = False

    def of(self, level: Level) -> Distribution | None:
        found: Distribution | None = getattr(level, self.name)
        return found

    def values(self, samples: Samples) -> Floats:
        """One for each request, with NaN where a request has none."""
        columns = samples.every if self.of_every_request else samples.ok
        inputs = [columns[field] for field in self.fields]
        values: Floats = self.compute(*inputs) if self.compute else inputs[0]
        return values

    def of_record(self, record: Record) -> float | None:
        """One request's value, whatever its outcome."""
        inputs: list[float | None] = [getattr(record, field) for field in self.fields]
        if self.compute is None:
            return inputs[0]
        value = float(self.compute(*(math.nan if each is None else each for each in inputs)))
        return None if math.isnan(value) else value


class UnfinishedWork(NamedTuple):
    """An estimate of what the server had done for the requests that were cancelled."""

    requests: float = 0
    output_tokens: float = 0


@dataclass(frozen=True, kw_only=True)
class RateMetric(Metric):
    """An amount of work, divided by the level's duration."""

    higher_is_better: bool = True
    # For the list of a level's totals.
    long_label: str
    # The amount in a level or in a block of one. None if the run does not measure it.
    count: Callable[[Settings, Samples], int | None]
    # What cancelled requests add. By default, they count as successful ones did on average.
    unfinished: Callable[[UnfinishedWork], float] | None = None

    def of(self, level: Level) -> float | None:
        found: float | None = getattr(level, self.name)
        return found


def _rest_of_ttft(ttft: Floats, prefill: Floats, queue: Floats) -> Floats:
    import numpy

    # Some servers report their prefill time and no time in the queue.
    return ttft - prefill - numpy.nan_to_num(queue)


def _output_tokens(settings: Settings, samples: Samples) -> int | None:
    return None if settings.endpoint == "embeddings" else samples.total("output_tokens")


def _good_requests(settings: Settings, samples: Samples) -> int | None:
    from tokenrig.loadtest.metrics.slo_check import good_requests

    return good_requests(settings, samples) if settings.slo else None


TIMES = (
    TTFT := TimeMetric(
        name="ttft_ms",
        label="TTFT",
        short_label="TTFT",
        fields=("ttft_ms",),
        in_summary=True,
        compared=True,
        in_slos=True,
    ),
    TimeMetric(
        name="queue_ms",
        label="TTFT: queue",
        short_label="queue",
        fields=("queue_ms",),
        part_of_ttft=True,
    ),
    TimeMetric(
        name="prefill_ms",
        label="TTFT: prefill",
        short_label="prefill",
        fields=("prefill_ms",),
        part_of_ttft=True,
    ),
    TimeMetric(
        name="ttft_rest_ms",
        label="TTFT: the rest",
        short_label="the rest",
        fields=("ttft_ms", "prefill_ms", "queue_ms"),
        compute=_rest_of_ttft,
        part_of_ttft=True,
    ),
    TimeMetric(
        name="first_answer_ms",
        label="First answer",
        short_label="first answer",
        fields=("first_answer_ms",),
        in_slos=True,
    ),
    TimeMetric(
        name="chunk_gap_ms",
        label="Chunk gap",
        short_label="chunk gap",
        fields=("longest_gap_ms",),
        over_gaps=True,
        between_chunks=True,
        compared=True,
        in_slos=True,
    ),
    TPOT := TimeMetric(
        name="tpot_ms",
        label="TPOT",
        short_label="TPOT",
        fields=("tpot_ms",),
        between_chunks=True,
        in_summary=True,
        compared=True,
        in_slos=True,
    ),
    LATENCY := TimeMetric(
        name="latency_ms",
        label="Latency",
        short_label="latency",
        fields=("elapsed_ms",),
        in_summary=True,
        compared=True,
        in_slos=True,
    ),
    TimeMetric(
        name="start_delay_ms",
        label="Start delay",
        short_label="start delay",
        fields=("start_delay_ms",),
        of_every_request=True,
    ),
    TimeMetric(
        name="connect_ms",
        label="Connecting",
        short_label="connect",
        fields=("connect_ms",),
        of_every_request=True,
    ),
)

RATES = (
    REQUEST_RATE := RateMetric(
        name="requests_per_s",
        unit="req/s",
        label="Requests/s",
        short_label="Req/s",
        long_label="Requests a second",
        count=lambda _, samples: samples.outcomes.ok,
        unfinished=lambda work: work.requests,
        in_summary=True,
        compared=True,
    ),
    GOODPUT := RateMetric(
        name="goodput_per_s",
        unit="req/s",
        label="Goodput/s",
        short_label="Goodput",
        long_label="Goodput, requests a second",
        count=_good_requests,
        compared=True,
    ),
    TOKEN_RATE := RateMetric(
        name="output_tokens_per_s",
        unit="tokens/s",
        label="Output tokens/s",
        short_label="Tok/s",
        long_label="Output tokens a second",
        count=_output_tokens,
        unfinished=lambda work: work.output_tokens,
        in_summary=True,
        compared=True,
    ),
)

# Only comparisons have it. It counts empty replies too, so a level's counts don't give it.
ERROR_SHARE = Metric(
    name="error_share", unit="%", label="Errors", short_label="errors", compared=True
)

_M = TypeVar("_M", bound=Metric)


def _starting_with(metrics: Sequence[_M], *names: str) -> tuple[_M, ...]:
    """Puts the named metrics first, in that order. The others follow as they are."""
    places = {name: place for place, name in enumerate(names)}
    return tuple(sorted(metrics, key=lambda metric: places.get(metric.name, len(names))))


# Views of the table. A new metric appears in them without being named here.
BY_NAME = {metric.name: metric for metric in (*TIMES, *RATES, ERROR_SHARE)}
SLO_TIMES = {metric.name.removesuffix("_ms"): metric for metric in TIMES if metric.in_slos}
TTFT_PARTS = tuple(metric for metric in TIMES if metric.part_of_ttft)
SUMMARY_TIMES = tuple(metric for metric in TIMES if metric.in_summary)
SUMMARY_RATES = tuple(metric for metric in RATES if metric.in_summary)
PAGE_TIMES = _starting_with(
    TIMES,
    *("ttft_ms", "first_answer_ms", "tpot_ms", "chunk_gap_ms", "latency_ms"),
    *("connect_ms", "start_delay_ms"),
)
COMPARED_TIMES = _starting_with(
    [m for m in TIMES if m.compared], "ttft_ms", "tpot_ms", "latency_ms"
)
COMPARED_RATES = _starting_with(
    [m for m in RATES if m.compared], "requests_per_s", "output_tokens_per_s"
)
COMPARED = (*COMPARED_RATES, ERROR_SHARE, *COMPARED_TIMES)
