"""The rows of an export. Their names are a promise: add to them, and never rename one."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

import msgspec

from tokenrig.loadtest.metrics.definitions import TIMES
from tokenrig.loadtest.result import Result
from tokenrig.store.records import OK, Record, Transcript


class Step(msgspec.Struct, frozen=True, gc=False):
    step: str
    # Since the request's start, so what led up to it is negative.
    at_ms: float


def steps(record: Record) -> list[Step]:
    """The steps that the request reached, in order."""
    times = record.chunks.times_us if record.chunk_count is not None else []
    moments = {
        "due": None if record.start_delay_ms is None else -record.start_delay_ms,
        "waiting_for_connection": -record.wait_ms if record.wait_ms else None,
        # A request that never had a connection took no time.
        "sent": 0 if record.elapsed_ms else None,
        "first_byte": record.first_byte_ms,
        "first_chunk": times[0] / 1000 if times else None,
        "first_answer": record.first_answer_ms,
        "last_chunk": times[-1] / 1000 if times else None,
        "end": record.elapsed_ms,
    }
    return [Step(name, _whole_microseconds(at)) for name, at in moments.items() if at is not None]


def _whole_microseconds(milliseconds: float) -> float:
    """Cut as the chunks' times are, so that no step seems to come before an earlier one."""
    return int(round(milliseconds * 1000, 3)) / 1000


class Row(msgspec.Struct, frozen=True, gc=False):
    """Identifies a request. `level`, `warmup` and `number` are its key within the run."""

    run_id: str
    level: int
    concurrency: int | None
    rate: float | None
    warmup: bool
    number: int
    user: int
    turn: int
    outcome: str


class RequestRow(Row, frozen=True, gc=False):
    started_at: datetime
    start_s: float
    http_status: int | None
    detail: str | None
    request_id: str | None
    finish_reason: str | None
    start_delay_ms: float | None
    wait_ms: float
    connect_ms: float | None
    first_byte_ms: float | None
    ttft_ms: float | None
    first_answer_ms: float | None
    latency_ms: float | None
    elapsed_ms: float
    tpot_ms: float | None
    longest_gap_ms: float | None
    queue_ms: float | None
    prefill_ms: float | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    reasoning_tokens: int | None
    max_tokens: int | None
    token_source: str | None
    characters: int
    chunks: int | None
    text: str
    reasoning: str
    tool_calls: str
    request_body: str
    reply_headers: dict[str, str]
    error_body: str | None
    steps: list[Step]


class ChunkRow(Row, frozen=True, gc=False):
    index: int
    time_ms: float
    gap_ms: float | None
    tokens: int | None
    characters: int
    text: str
    reasoning: str
    tool_calls: str


_AS_RECORDED = [
    name
    for name in RequestRow.__struct_fields__[len(Row.__struct_fields__) :]
    if name in Record.__struct_fields__ and name != "chunks"
]
# Times that have a column and are not stored under its name. Only a success has them.
_COMPUTED = [
    metric
    for metric in TIMES
    if metric.name in RequestRow.__struct_fields__ and metric.name not in _AS_RECORDED
]


def request_row(result: Result, record: Record) -> RequestRow:
    transcript, chunks = record.transcript or Transcript(), record.chunks
    began = datetime.fromisoformat(result.started_at).astimezone(UTC)
    values = {name: getattr(record, name) for name in _AS_RECORDED}
    for metric in _COMPUTED:
        values[metric.name] = metric.of_record(record) if record.outcome == OK else None
    return RequestRow(
        *_identity(result, record),
        **values,
        started_at=began + timedelta(seconds=record.start_s),
        chunks=record.chunk_count,
        text="".join(chunks.texts),
        reasoning="".join(chunks.reasonings),
        tool_calls="".join(chunks.calls),
        request_body=transcript.request_body.decode(errors="backslashreplace"),
        reply_headers=transcript.headers,
        error_body=transcript.error_body,
        steps=steps(record),
    )


def chunk_rows(result: Result, record: Record) -> Iterator[ChunkRow]:
    identity, chunks = _identity(result, record), record.chunks
    times = chunks.times_us
    blanks = [""] * len(times)
    parts = (chunks.texts or blanks, chunks.reasonings or blanks, chunks.calls or blanks)
    tokens: Sequence[int | None] = chunks.tokens or [None for _ in times]
    for index, (time, count, *texts) in enumerate(zip(times, tokens, *parts, strict=True)):
        gap = (time - times[index - 1]) / 1000 if index else None
        yield ChunkRow(*identity, index, time / 1000, gap, count, sum(map(len, texts)), *texts)


def _identity(
    result: Result, record: Record
) -> tuple[str, int, int | None, float | None, bool, int, int, int, str]:
    # From the settings, since a level that is still running is not in the result yet.
    concurrency, rate = result.settings.loads()[record.level]
    place = (record.warmup, record.number, record.user, record.turn)
    return result.id, record.level, concurrency, rate, *place, record.outcome
