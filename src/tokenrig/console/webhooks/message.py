"""The message about a run, for any service. Its JSON field names are a public interface."""

from typing import Literal

import msgspec

from tokenrig.loadtest.capacity.document import Capacity
from tokenrig.loadtest.capacity.summary_text import headline
from tokenrig.loadtest.model_names import measured_model
from tokenrig.loadtest.result import Counts, Distribution, Level, Result, Status
from tokenrig.protocol.secrets import one_line

Event = Literal["start", "end", "test"]

# Feishu accepts messages of up to 20 KB.
_LEVELS_TOLD = 20


class Headline(msgspec.Struct, frozen=True):
    """Fields of a result's level."""

    concurrency: int | None
    rate: float | None
    requests: Counts
    requests_per_s: float | None
    output_tokens_per_s: float | None
    ttft_ms: Distribution | None
    latency_ms: Distribution | None


class Summary(msgspec.Struct, frozen=True):
    """Fields of a result. Its settings are left out, since they hold the prompt."""

    id: str
    name: str | None
    status: Status
    error: str | None
    started_at: str
    ended_at: str | None
    slo_met: bool | None
    levels: list[Headline]
    capacity: Capacity | msgspec.UnsetType = msgspec.UNSET


class Message(msgspec.Struct, frozen=True):
    event: Event
    text: str
    url: str | None = None
    run: Summary | None = None


TEST_MESSAGE = Message(
    "test", "This is a test from tokenrig. Runs that use this webhook will show here."
)


def about(event: Event, result: Result, console_url: str | None) -> Message:
    if event == "start":
        # A short run may have ended before its start is announced, so leave the outcome out.
        result = msgspec.structs.replace(
            result, status="running", error=None, ended_at=None, slo_met=None, levels=[]
        )
        result = msgspec.structs.replace(result, capacity=msgspec.UNSET)
    name = one_line(result.name or result.id, 200)
    lines = [f"Load test {'started' if event == 'start' else result.status}: {name}"]
    if model := measured_model(result):
        lines.append(f"Model: {one_line(model, 200)}")
    if result.error:
        lines.append(f"Cause: {one_line(result.error, 500)}")
    told = result.levels
    if search := result.search:
        lines += [f"Capacity: {headline(search)}", one_line(search.summary, 1000)]
        told = [] if search.level is None else [told[search.level]]
    lines += map(_figures, told[:_LEVELS_TOLD])
    if len(told) > _LEVELS_TOLD:
        lines.append(f"Levels not shown: {len(told) - _LEVELS_TOLD}")
    if result.slo_met is not None and not search:
        missed = dict.fromkeys(v.slo for level in result.levels for v in level.slos if not v.met)
        lines.append(f"SLOs missed: {one_line(', '.join(missed))}" if missed else "SLOs met")
    elif result.settings.slo and result.has_ended and not search:
        lines.append("SLOs not shown to be met")
    if any(level.client.limited for level in told):
        lines.append("The tester itself was a limit, so these figures are not the server's alone.")
    url = f"{console_url.rstrip('/')}/console/runs/{result.id}" if console_url else None
    lines.append(url or f"Run {result.id}")
    summary = msgspec.convert(result.to_dict(), Summary)
    return Message(event, "\n".join(lines), url, summary)


def _figures(level: Level) -> str:
    parts = [f"{level.requests.ok:,} ok", f"{level.requests.failed:,} failed"]
    if level.requests_per_s:
        parts.append(f"{level.requests_per_s:,.2f} requests/s")
    if level.output_tokens_per_s:
        parts.append(f"{level.output_tokens_per_s:,.1f} tokens/s")
    for title, times in (("TTFT", level.ttft_ms), ("latency", level.latency_ms)):
        if times:
            parts.append(f"{title} p50 {times.p50:,.1f} ms and p95 {times.p95:,.1f} ms")
    return f"At {level.label}: {', '.join(parts)}"
