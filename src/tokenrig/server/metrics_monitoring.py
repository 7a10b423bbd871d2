"""The routes that watchers call."""

from collections.abc import Callable
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tokenrig.server.endpoint import Endpoint
from tokenrig.server.metrics import Metrics
from tokenrig.server.responses import json_response


class Health(msgspec.Struct):
    status: Literal["ok", "loading"]


class Monitoring:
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
