"""Prometheus metrics. Labels hold only routes and configured names, so clients can't add series."""

from collections.abc import Callable, Iterator
from typing import Literal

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

from tokenrig.runtime.loaded_model import Status
from tokenrig.runtime.runtime import Runtime
from tokenrig.server.endpoint import Endpoint
from tokenrig.server.request_record import RequestRecord
from tokenrig.server.responses import json_response

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_GAUGES = {
    "model_loaded": "1 if the model is loaded.",
    "model_memory_bytes": "What counts against memory_limit.",
    "model_resident_bytes": "The resident memory of the model's processes.",
    "requests_in_flight": "Requests that are running, queued, or waiting for a load.",
    "sequences_running": "Choices that have a slot.",
    "sequences_waiting": "Choices in the queue.",
    "cache_used_tokens": "Tokens in the cache, with those kept for reuse.",
    "cache_capacity_tokens": "The size of the cache.",
}


class Metrics:
    def __init__(self, runtime: Runtime) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = CollectorRegistry()
        registry.register(_Models(runtime))
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ("model", *labels), "tokenrig", registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            names = ("model", *labels)
            return Histogram(
                name, meaning, names, "tokenrig", "", "seconds", registry, None, _SECONDS
            )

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


class _Models(Collector):
    """Reads the runtime's state when it is scraped."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"tokenrig_{name}", meaning, labels=("model", *labels))

        gauges = {
            name: GaugeMetricFamily(f"tokenrig_{name}", meaning, labels=["model"])
            for name, meaning in _GAUGES.items()
        }
        loads = counter("model_loads", "Loads that have ended.", "outcome")
        loading = counter("model_load_seconds", "Time spent on loads that succeeded.")
        unloads = counter("model_unloads", "Unloads.", "reason")
        live = counter("live_output_tokens", "Generated tokens, counted as they come.")
        drafted = counter("drafted_tokens", "Tokens guessed ahead, since the model was loaded.")
        accepted = counter("accepted_tokens", "Guessed tokens that were right.")

        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"tokenrig_{name}", meaning, labels=("model", "replica"))

        # By the field of a `Tally` that each shows.
        replicas: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            "serving": gauge("replica_up", "1 if the replica has a worker that serves."),
            "load": gauge("replica_sequences", "Choices and inputs that it has not finished."),
            "requests": counter("replica_requests", "Requests that it was given.", "replica"),
            "losses": counter("replica_losses", "Its workers that died or hung.", "replica"),
            "moved": counter("replica_moves", "Requests that left a lost worker.", "replica"),
        }
        for model in self._runtime.model_registry.models:
            status = self._runtime.status(model)
            for name, value in _levels(status).items():
                gauges[name].add_metric([model], value)
            loads.add_metric([model, "ok"], status.history.loads)
            loads.add_metric([model, "failed"], status.history.failed_loads)
            loading.add_metric([model], status.history.load_seconds)
            live.add_metric([model], status.history.output.total)
            if status.activity is not None:
                drafted.add_metric([model], status.activity.drafted)
                accepted.add_metric([model], status.activity.accepted)
            for reason, count in status.history.unloads.items():
                unloads.add_metric([model, reason], count)
            for number, tally in enumerate(status.replicas, 1):
                for field, family in replicas.items():
                    family.add_metric([model, str(number)], getattr(tally, field))
        yield from (*gauges.values(), loads, loading, unloads, live, drafted, accepted)
        yield from replicas.values()


def _levels(status: Status) -> dict[str, int]:
    levels = {
        "model_loaded": int(status.state == "loaded"),
        "model_memory_bytes": status.memory,
        "model_resident_bytes": status.resident,
        "requests_in_flight": status.requests,
    }
    if (activity := status.activity) is not None:
        levels |= {"sequences_running": activity.running, "sequences_waiting": activity.waiting}
        if status.info is not None and status.info.cache_tokens is not None:
            levels["cache_used_tokens"] = activity.cached_tokens
            levels["cache_capacity_tokens"] = status.info.cache_tokens
    return levels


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
