"""Prometheus metrics, and the routes for monitoring: /metrics, /health and /healthz.

Labels hold only routes and configured names, so that clients can't add series.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Literal, NamedTuple

import msgspec
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from tokenrig.engines.replicas.replica import Tally
from tokenrig.runtime.loaded_model import Status
from tokenrig.runtime.runtime import Runtime
from tokenrig.server.endpoint import Endpoint
from tokenrig.server.request_record import RequestRecord
from tokenrig.server.responses import json_response

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class _ModelMetric(NamedTuple):
    """A metric that is read from each model's status when Prometheus scrapes the server."""

    family: type[GaugeMetricFamily | CounterMetricFamily]
    name: str
    meaning: str
    # Returns None if the model has no value now, and with a `label` a value for each of its values.
    read: Callable[[Status], float | Mapping[str, float] | None]
    label: str | None = None


_gauge = partial(_ModelMetric, GaugeMetricFamily)
_counter = partial(_ModelMetric, CounterMetricFamily)


def _per_replica(
    make: Callable[..., _ModelMetric], name: str, meaning: str, read: Callable[[Tally], float]
) -> _ModelMetric:
    def values(status: Status) -> dict[str, float]:
        return {str(number): read(tally) for number, tally in enumerate(status.replicas, 1)}

    return make(name, meaning, values, "replica")


def _cache_capacity(status: Status) -> int | None:
    return status.info.cache_tokens if status.activity and status.info else None


def _cache_used(status: Status) -> int | None:
    has_cache = _cache_capacity(status) is not None
    return status.activity.cached_tokens if status.activity and has_cache else None


_MODEL_METRICS = (
    _gauge("model_loaded", "1 if the model is loaded.", lambda s: int(s.state == "loaded")),
    _gauge("model_memory_bytes", "What counts against memory_limit.", lambda s: s.memory),
    _gauge(
        "model_resident_bytes",
        "The resident memory of the model's processes.",
        lambda s: s.resident,
    ),
    _gauge(
        "requests_in_flight",
        "Requests that are running, queued, or waiting for a load.",
        lambda s: s.requests,
    ),
    _gauge(
        "sequences_running",
        "Choices that have a slot.",
        lambda s: s.activity.running if s.activity else None,
    ),
    _gauge(
        "sequences_waiting",
        "Choices in the queue.",
        lambda s: s.activity.waiting if s.activity else None,
    ),
    _gauge("cache_used_tokens", "Tokens in the cache, with those kept for reuse.", _cache_used),
    _gauge("cache_capacity_tokens", "The size of the cache.", _cache_capacity),
    _counter(
        "model_loads",
        "Loads that have ended.",
        lambda s: {"ok": s.history.loads, "failed": s.history.failed_loads},
        "outcome",
    ),
    _counter(
        "model_load_seconds",
        "Time spent on loads that succeeded.",
        lambda s: s.history.load_seconds,
    ),
    _counter(
        "model_unloads",
        "Unloads.",
        lambda s: {str(reason): count for reason, count in s.history.unloads.items()},
        "reason",
    ),
    _counter(
        "live_output_tokens",
        "Generated tokens, counted as they come.",
        lambda s: s.history.output.total,
    ),
    _counter(
        "drafted_tokens",
        "Tokens guessed ahead, since the model was loaded.",
        lambda s: s.activity.drafted if s.activity else None,
    ),
    _counter(
        "accepted_tokens",
        "Guessed tokens that were right.",
        lambda s: s.activity.accepted if s.activity else None,
    ),
    _per_replica(
        _gauge, "replica_up", "1 if the replica has a worker that serves.", lambda r: r.serving
    ),
    _per_replica(
        _gauge,
        "replica_sequences",
        "Choices and inputs that it has not finished.",
        lambda r: r.load,
    ),
    _per_replica(_counter, "replica_requests", "Requests that it was given.", lambda r: r.requests),
    _per_replica(_counter, "replica_losses", "Its workers that died or hung.", lambda r: r.losses),
    _per_replica(_counter, "replica_moves", "Requests that left a lost worker.", lambda r: r.moved),
)


def _described(name: str, meaning: str, label_names: Iterable[str]) -> tuple[str, str, list[str]]:
    """Every metric of ours has this prefix, and the model as its first label."""
    return f"tokenrig_{name}", meaning, ["model", *label_names]


class Metrics:
    """Holds all the metrics, and updates those of requests as each request ends."""

    def __init__(self, runtime: Runtime) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = CollectorRegistry()
        registry.register(_ModelCollector(runtime))
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(*_described(name, meaning, labels), registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            described = _described(name, meaning, labels)
            return Histogram(*described, unit="seconds", registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._fallbacks = counter("fallbacks", "Requests that another model took.", "fallback")
        self._input = counter("input_tokens", "Prompt tokens, with the cached ones.")
        self._cached = counter("cached_tokens", "Prompt tokens that were not computed again.")
        self._output = counter("output_tokens", "Generated tokens.")
        self._duration = seconds("request_duration", "Of successful requests.", "route")
        self._ttft = seconds("time_to_first_token", "From a request's arrival.")
        self._queue = seconds("queue_time", "Until a request got a slot.")

    def count(self, route: str, record: RequestRecord, duration_s: float) -> None:
        model, usage = record.fallback or record.model or "", record.usage
        self._requests.labels(model, route, record.status).inc()
        if record.fallback:
            self._fallbacks.labels(record.model, record.fallback).inc()
        if record.status == 200 and model:
            self._duration.labels(model, route).observe(duration_s)
        if record.ttft_s is not None:
            self._ttft.labels(model).observe(record.ttft_s)
        if usage.timings is not None:
            self._queue.labels(model).observe(usage.timings.queue_ms / 1000)
        counts = (usage.input_tokens, usage.cached_tokens, usage.output_tokens)
        for counter, count in zip((self._input, self._cached, self._output), counts, strict=True):
            if count is not None and count >= 0:
                counter.labels(model).inc(count)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class _ModelCollector(Collector):
    """Reads the runtime's state when it is scraped."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        runtime = self._runtime
        statuses = {model: runtime.status(model) for model in runtime.model_registry.models}
        for metric in _MODEL_METRICS:
            extra_labels = [metric.label] if metric.label else []
            name, meaning, labels = _described(metric.name, metric.meaning, extra_labels)
            family = metric.family(name, meaning, labels=labels)
            for model, status in statuses.items():
                values = metric.read(status)
                if isinstance(values, Mapping):
                    for label, value in values.items():
                        family.add_metric([model, label], value)
                elif values is not None:
                    family.add_metric([model], values)
            yield family


class Health(msgspec.Struct):
    status: Literal["ok", "loading"]


class MonitoringRoutes:
    def __init__(self, metrics: Metrics, is_ready: Callable[[], bool]) -> None:
        self._metrics = metrics
        self._is_ready = is_ready

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/health", self.health, Health),
            Endpoint("/healthz", self.alive, Health),
            Endpoint("/metrics", self.metrics, str),
        ]

    async def health(self, request: Request) -> Response:
        """Answer 503 until the models named at start have loaded, and 200 from then on."""
        if self._is_ready():
            return json_response(Health("ok"))
        return json_response(Health("loading"), 503)

    async def alive(self, request: Request) -> Response:
        """Answer 200 for as long as the server runs."""
        return json_response(Health("ok"))

    async def metrics(self, request: Request) -> Response:
        """Give the metrics in Prometheus's text format."""
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")
