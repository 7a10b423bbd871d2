"""The result document. Its names are a promise: add to them, and never rename one."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from tokenrig.loadtest.plan import Endpoint

TokenSource = Literal["usage", "tokenizer", "chunks"]
Status = Literal["completed", "failed", "stopped"]


class Distribution(msgspec.Struct, frozen=True):
    mean: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    p999: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Distribution | None":
        # Not imported sooner, so that the first request isn't kept waiting for it.
        import numpy

        if not values:
            return None
        points = numpy.percentile(values, (0, 50, 90, 95, 99, 99.9, 100))
        return cls(*(round(float(value), 6) for value in (numpy.mean(values), *points)))


class Counts(msgspec.Struct, frozen=True):
    ok: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def total(self) -> int:
        return self.ok + self.failed + self.cancelled


class Client(msgspec.Struct, frozen=True):
    limited: bool
    lag_ms: Distribution | None
    merged_share: float | None
    peak_in_flight: int


class Level(msgspec.Struct, frozen=True, kw_only=True):
    concurrency: int
    rate: float | None = None
    duration_s: float | None
    requests: Counts
    errors: dict[str, int]
    warmup_requests: Counts
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    chunks: int | None
    token_source: TokenSource | None
    requests_per_s: float | None
    output_tokens_per_s: float | None
    goodput_per_s: float | None = None
    ttft_ms: Distribution | None
    first_answer_ms: Distribution | None
    chunk_gap_ms: Distribution | None
    tpot_ms: Distribution | None
    latency_ms: Distribution | None
    connect_ms: Distribution | None
    start_delay_ms: Distribution | None = None
    client: Client


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Headers, extra fields, the URL's query and the prompt's text may be secret: not kept."""

    url: str
    endpoint: Endpoint
    model: str
    concurrency: tuple[int, ...]
    requests: int | None
    requests_per_user: int | None
    duration_s: float | None
    warmup: int
    input_tokens: int | None
    prefix_tokens: int | None
    max_tokens: int | None
    temperature: float | None
    stream: bool
    ignore_eos: bool
    tokenizer: str | None
    seed: int


class Result(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    id: str
    name: str | None
    status: Status
    # Why the run failed.
    error: str | None
    started_at: str
    settings: Settings
    warnings: list[str]
    levels: list[Level]

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"
