"""Summarizes one level's samples as a `Level` of the result."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy

from tokenrig.loadtest.failure_remedies import LOST_SENDER
from tokenrig.loadtest.metrics.client_saturation import saturation_reason
from tokenrig.loadtest.metrics.definitions import (
    RATES,
    TIMES,
    TOKEN_RATE,
    RateMetric,
    UnfinishedWork,
)
from tokenrig.loadtest.metrics.distributions import Floats, defined, distribution
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.metrics.slo_check import judge
from tokenrig.loadtest.result import Client, Level, PerPeriod, PerRequest, Settings, TokenSource
from tokenrig.loadtest.slo import read_slos

# How many of the last replies show how long a request was taking at the end.
_RECENT_REPLIES = 5
# A request that has taken this much longer than any reply did is stuck, not nearly done.
_STUCK_FACTOR = 1.5

_LEAST_EXACT_FIRST: tuple[TokenSource | None, ...] = (None, "chunks", "tokenizer", "usage")


def unfinished_work(samples: Samples) -> UnfinishedWork:
    """Estimates the work that was done for the requests in flight when the level was stopped.

    The level's duration includes the time that they took, so its rates would be too low without it.
    """
    ok, cancelled = samples.ok, samples.cancelled
    if not len(cancelled["elapsed_ms"]):
        return UnfinishedWork()
    if not samples.outcomes.ok:
        return UnfinishedWork(0, float(numpy.nansum(cancelled["output_tokens"])))
    tokens, chunks = numpy.nansum(ok["output_tokens"]), numpy.nansum(ok["chunk_count"])
    tokens_each = tokens / samples.outcomes.ok
    if tokens and chunks:
        # A stream that is cut has no usage, so its chunks are taken to be like the others.
        received = numpy.nan_to_num(cancelled["chunk_count"]) * tokens / chunks
        received = numpy.fmin(received, cancelled["max_tokens"])
        return UnfinishedWork(
            float((received / tokens_each).clip(max=1).sum()), float(received.sum())
        )
    requests = float(_shares_by_time(samples).sum())
    return UnfinishedWork(requests, float(requests * tokens_each))


def _shares_by_time(samples: Samples) -> Floats:
    """Estimates how much of each cancelled request was done, when there are no chunks to count.

    The quickest reply shows how long the work takes. What recent ones took beyond that was a wait
    in the server's queue, in which no work was done.
    """
    latencies, elapsed = samples.ok["latency_ms"], samples.cancelled["elapsed_ms"]
    by_end = numpy.argsort(samples.ok["start_s"] + latencies / 1000)
    work_ms = max(latencies.min(), 1e-6)
    wait_ms = numpy.median(latencies[by_end[-_RECENT_REPLIES:]]) - work_ms
    shares = ((elapsed - wait_ms) / work_ms).clip(0, 1)
    return numpy.where(elapsed > _STUCK_FACTOR * latencies.max(), 0, shares)


class ClientLoad(msgspec.Struct, frozen=True):
    """The tester's own load during a level. A run that was interrupted has only the defaults."""

    lags_ms: Sequence[float] = ()
    cpu_share: float | None = None
    recording_lag_s: float | None = None
    lost_sender: bool = False


def summarize(settings: Settings, index: int, samples: Samples, effort: ClientLoad) -> Level:
    concurrency, rate = settings.loads()[index]
    ok, counts, duration = samples.ok, samples.outcomes.counts, samples.duration_s
    slos = read_slos(settings.slo)
    generates = settings.endpoint != "embeddings"
    input_tokens = samples.total("input_tokens")
    output_tokens = TOKEN_RATE.count(settings, samples)
    unfinished = unfinished_work(samples)
    metrics: dict[str, Any] = {
        **{metric.name: _per_second(metric, settings, samples, unfinished) for metric in RATES},
        **{metric.name: samples.distribution(metric) for metric in TIMES},
    }
    level = Level(
        concurrency=concurrency,
        rate=rate,
        duration_s=duration,
        requests=counts,
        errors=dict(samples.outcomes.errors.most_common()),
        finish_reasons=dict(samples.finish_reasons.most_common()),
        warmup_requests=samples.warmup.counts,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=_total_of_those_given(ok["cached_tokens"]),
        reasoning_tokens=_total_of_those_given(ok["reasoning_tokens"]),
        max_tokens=samples.total("max_tokens"),
        characters=int(ok["characters"].sum()),
        chunks=int(defined(ok["chunk_count"]).sum()) if settings.stream else None,
        token_source=next((s for s in _LEAST_EXACT_FIRST if s in samples.token_sources), None),
        **metrics,
        per_request=PerRequest(
            distribution(ok["chunk_count"]),
            distribution(ok["input_tokens"]),
            distribution(ok["output_tokens"]),
            distribution(ok["characters"]) if generates else None,
            distribution(ok["output_tokens_per_s"]),
        ),
        per_second=_per_period(samples, 1, input_tokens, output_tokens),
        per_minute=_per_period(samples, 60, input_tokens, output_tokens),
        slos=[judge(slo, settings, samples) for slo in slos],
        client=_client(samples, effort),
        other_models=dict(samples.other_models.most_common()) or msgspec.UNSET,
    )
    own_delay = distribution(samples.every["start_delay_ms"] - samples.every["wait_ms"])
    reason = LOST_SENDER if effort.lost_sender else saturation_reason(level, own_delay)
    client = msgspec.structs.replace(level.client, limited=reason is not None, reason=reason)
    return msgspec.structs.replace(level, client=client)


def _per_second(
    metric: RateMetric, settings: Settings, samples: Samples, unfinished: UnfinishedWork
) -> float | None:
    count, duration = metric.count(settings, samples), samples.duration_s
    if count is None or not duration:
        return None
    if metric.unfinished:
        more = metric.unfinished(unfinished)
    else:
        more = unfinished.requests * count / samples.outcomes.ok if count else 0
    return (count + more) / duration


def _total_of_those_given(counts: Floats) -> int | None:
    """Some servers mention cached or reasoning tokens only when there are some."""
    given = defined(counts)
    return int(given.sum()) if len(given) else None


def _per_period(
    samples: Samples, seconds: int, input_tokens: int | None, output_tokens: int | None
) -> PerPeriod | None:
    periods = int((samples.duration_s or 0) // seconds)
    if not periods:
        return None
    sums = {
        name: values[: periods * seconds].reshape(-1, seconds).sum(axis=1)
        for name, values in samples.timeline.series().items()
    }
    inputs = sums["input_tokens"] + (numpy.nan if input_tokens is None else 0)
    outputs = sums["output_tokens"] + (numpy.nan if output_tokens is None else 0)
    series = (sums["succeeded"], inputs, outputs, inputs + outputs, sums["characters"])
    return PerPeriod(*map(distribution, [*series, sums["active_users"] / seconds]))


def _client(samples: Samples, effort: ClientLoad) -> Client:
    every, duration = samples.every, samples.duration_s
    gaps, counts = samples.gaps.milliseconds()
    chunks = defined(samples.ok["chunk_count"]).sum()
    # A conversation's later turns wait for replies, so only first ones follow the schedule.
    scheduled = ~numpy.isnan(every["start_delay_ms"]) & (every["turn"] == 0)
    starts = every["start_s"][scheduled]
    return Client(
        lag_ms=distribution(effort.lags_ms),
        # Chunks have the same time only when they came in the same read.
        merged_share=float(counts[gaps == 0].sum() / chunks) if chunks else None,
        cpu_share=effort.cpu_share,
        peak_in_flight=_peak_in_flight(every),
        mean_in_flight=float(every["elapsed_ms"].sum() / 1000 / duration) if duration else None,
        scheduled_per_s=_rate(starts - every["start_delay_ms"][scheduled] / 1000),
        sent_per_s=_rate(starts),
        recording_lag_s=effort.recording_lag_s,
    )


def _peak_in_flight(every: dict[str, Floats]) -> int:
    written = every["elapsed_ms"] > 0
    starts = numpy.sort(every["start_s"][written])
    ends = numpy.sort((every["start_s"] + every["elapsed_ms"] / 1000)[written])
    open_at_start = numpy.arange(1, len(starts) + 1) - numpy.searchsorted(ends, starts, "right")
    return int(open_at_start.max(initial=0))


def _rate(times_s: Floats) -> float | None:
    span = numpy.ptp(times_s) if len(times_s) > 1 else 0
    return float((len(times_s) - 1) / span) if span > 1e-6 else None
