"""Gives every request an id, and logs it and counts it in the metrics when it ends.

It also opens and closes the `RequestMemory` that the request's buffers are charged to.
"""

import json
import logging
import re
import time
from collections.abc import Awaitable
from urllib.parse import quote

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenrig.core.request_memory import CURRENT, MemoryPool, RequestMemory
from tokenrig.protocol.chunks import FALLBACK_HEADER
from tokenrig.server.console_messages import is_for_console
from tokenrig.server.metrics import Metrics
from tokenrig.server.request_record import RequestRecord
from tokenrig.server.responses import MESSAGES_PATH

log = logging.getLogger("tokenrig.requests")

# Monitors poll these every few seconds, so only their errors are logged.
_POLLED = frozenset({"/health", "/healthz", "/metrics", "/activity", "/admin/models"})
_BARE = re.compile(r"[\w./:@+-]+", re.ASCII)


def _is_routine(scope: Scope, record: RequestRecord) -> bool:
    if record.error is not None:
        return False
    if scope["method"] == "GET" and (scope.get("from_console") or is_for_console(scope["path"])):
        return (record.sent_status or 0) < 400
    return scope["path"] in _POLLED


class AccessLog:
    def __init__(
        self, app: ASGIApp, metrics: Metrics, pool: MemoryPool, *, log_prompts: bool
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._pool = pool
        self._log_prompts = log_prompts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"] = RequestRecord.of(Headers(scope=scope))

        def recording_send(message: Message) -> Awaitable[None]:
            if "status" in message:
                record.sent_status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
                if scope["path"].startswith(MESSAGES_PATH):
                    message["headers"].append((b"request-id", record.id.encode()))
                if record.fallback:
                    named = quote(record.fallback).encode()
                    message["headers"].append((FALLBACK_HEADER.encode(), named))
            elif not message.get("more_body"):
                record.sent_whole = True
            return send(message)

        CURRENT.set(memory := RequestMemory(self._pool))
        try:
            await self._app(scope, receive, recording_send)
        finally:
            memory.close()
            if record.error is not None:
                # The traceback's frames refer to the body and to this record. Only a full garbage
                # collection would free that cycle.
                record.error.__traceback__ = record.error.__context__ = None
            if not _is_routine(scope, record):
                self._end(scope, record, time.monotonic() - record.began)

    def _end(self, scope: Scope, record: RequestRecord, duration_s: float) -> None:
        route = scope["route"].path.replace(":path", "") if "route" in scope else ""
        route = "/console" if is_for_console(scope["path"]) else route
        self._metrics.count(route, record, duration_s)
        error, usage = record.error, record.usage
        fields = {
            "request_id": record.id,
            "client": client[0][:64] if (client := scope.get("client")) else None,
            "method": scope["method"],
            # Without the query, which may hold a key.
            "path": scope["path"][:200],
            "status": record.status,
            "model": record.model,
            "fallback": record.fallback,
            "input_tokens": usage.input_tokens,
            "cached_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
            "queue_ms": usage.timings and round(usage.timings.queue_ms, 1),
            "ttft_ms": record.ttft_s and round(1000 * record.ttft_s, 1),
            "duration_ms": round(1000 * duration_s, 1),
            "trace_id": record.trace_id,
            "code": error and error.code,
        }
        # A refusal may quote the prompt.
        if error is not None and (error.status >= 500 or self._log_prompts):
            fields["error"] = error.message
        if self._log_prompts and record.prompts:
            fields["prompts"] = msgspec.to_builtins(record.prompts)
        known = {name: value for name, value in fields.items() if value is not None}
        # The message is complete by itself, so the line makes sense under any log format.
        pairs = " ".join(f"{name}={_quoted(value)}" for name, value in known.items())
        log.info("%s", pairs, extra={"fields": known})


def _quoted(value: object) -> str:
    """A client's text is quoted, so that it can't forge a field or a line."""
    return value if isinstance(value, str) and _BARE.fullmatch(value) else json.dumps(value)
