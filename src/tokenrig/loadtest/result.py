"""The result document. Its field names are public: add to them, but never rename one.

Documents are also stored, so a new field needs a default.
"""

from typing import Any, Literal

import msgspec

from tokenrig.core.textfile import json_text
from tokenrig.loadtest.capacity.document import Capacity
from tokenrig.loadtest.rows import Endpoint

TokenSource = Literal["usage", "tokenizer", "chunks"]
Status = Literal["queued", "running", "completed", "failed", "stopped", "interrupted"]
Arrival = Literal["poisson", "constant", "gamma"]


class Distribution(msgspec.Struct, frozen=True):
    mean: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    p999: float
    max: float


STATISTICS = Distribution.__struct_fields__


class Counts(msgspec.Struct, frozen=True):
    ok: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def total(self) -> int:
        return self.ok + self.failed + self.cancelled


class PerRequest(msgspec.Struct, frozen=True):
    chunks: Distribution | None
    input_tokens: Distribution | None
    output_tokens: Distribution | None
    characters: Distribution | None
    output_tokens_per_s: Distribution | None


class PerPeriod(msgspec.Struct, frozen=True):
    """Over the level's whole seconds or minutes, idle ones included."""

    requests: Distribution | None
    input_tokens: Distribution | None
    output_tokens: Distribution | None
    total_tokens: Distribution | None
    characters: Distribution | None
    active_users: Distribution | None


class Verdict(msgspec.Struct, frozen=True):
    """Whether a level met one SLO."""

    slo: str
    # In milliseconds, or in percent for errors.
    value: float | None
    met: bool


class Client(msgspec.Struct, frozen=True, kw_only=True):
    """How well the tester itself kept up during a level."""

    limited: bool = False
    # What held the tester back.
    reason: str | None = None
    lag_ms: Distribution | None
    merged_share: float | None
    # The share of one core that the busiest sender used.
    cpu_share: float | None
    peak_in_flight: int
    mean_in_flight: float | None
    # In open loop: the rate at which requests were scheduled, and the rate at which they were sent.
    scheduled_per_s: float | None
    sent_per_s: float | None
    # The longest that an ended request waited to be stored.
    recording_lag_s: float | None


class Level(msgspec.Struct, frozen=True, kw_only=True):
    """The metrics at one load: a number of users, a rate of requests, or a trace."""

    # A closed loop has a concurrency, an open loop has a rate, and a trace has neither.
    concurrency: int | None
    rate: float | None
    duration_s: float | None
    requests: Counts
    errors: dict[str, int]
    finish_reasons: dict[str, int]
    warmup_requests: Counts
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    reasoning_tokens: int | None
    # The successful requests' limits on output tokens, added up.
    max_tokens: int | None
    characters: int
    chunks: int | None
    token_source: TokenSource | None
    # The rates and times are defined in `metrics/definitions.py`.
    requests_per_s: float | None
    output_tokens_per_s: float | None
    goodput_per_s: float | None
    ttft_ms: Distribution | None
    first_answer_ms: Distribution | None
    chunk_gap_ms: Distribution | None
    tpot_ms: Distribution | None
    latency_ms: Distribution | None
    connect_ms: Distribution | None
    start_delay_ms: Distribution | None
    # TTFT in three parts, where the server gives `timings`.
    queue_ms: Distribution | None
    prefill_ms: Distribution | None
    ttft_rest_ms: Distribution | None
    per_request: PerRequest
    per_second: PerPeriod | None
    per_minute: PerPeriod | None
    slos: list[Verdict]
    client: Client
    # How many successful replies named each model other than the requested one. It is present only
    # if some did.
    other_models: dict[str, int] | msgspec.UnsetType = msgspec.UNSET

    @property
    def label(self) -> str:
        return describe_load(self.concurrency, self.rate)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """How the run was set up, without header values and the URL's query, which may be secret."""

    url: str
    endpoint: Endpoint = "chat"
    # None if the server could not be asked.
    model: str | None
    concurrency: tuple[int, ...] | None = None
    rate: tuple[float, ...] | None = None
    arrival: Arrival | None = None
    burstiness: float | None = None
    ramp_s: float | None = None
    trace: str | None = None
    trace_speed: float | None = None
    requests: int | None = None
    requests_per_user: int | None = None
    duration_s: float | None = None
    warmup: int = 0
    max_total_tokens: int | None = None
    prompt: str | None = None
    dataset: str | None = None
    # A checksum of the dataset's or the trace's rows, so that a changed file is noticed.
    dataset_digest: str | None = None
    input_tokens: int | None = None
    # The top of a range that starts at `input_tokens`.
    input_tokens_max: int | None = None
    prefix_tokens: int | None = None
    turns: int | None = None
    think_time_s: tuple[float, float] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    stream: bool = True
    ignore_eos: bool = False
    usage: bool = True
    thinking: bool | None = None
    reasoning_model: bool = False
    extra: dict[str, Any] = {}
    header_names: tuple[str, ...] = ()
    proxy: str | None = None
    timeout_s: float = 600.0
    idle_timeout_s: float = 120.0
    slo: tuple[str, ...] = ()
    tokenizer: str | None = None
    seed: int = 0
    processes: int = 1
    # The Ray cluster that the senders ran on, and on how many of its nodes.
    ray: str | None = None
    nodes: int | None = None

    def loads(self) -> list[tuple[int | None, float | None]]:
        """The concurrency and the rate of each level."""
        if self.concurrency:
            return [(users, None) for users in self.concurrency]
        return [(None, rate) for rate in self.rate] if self.rate else [(None, None)]


class Result(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    id: str
    name: str | None = None
    status: Status
    # Why the run failed or was interrupted.
    error: str | None = None
    # For a run that has not started, this is when it was queued.
    started_at: str
    ended_at: str | None = None
    settings: Settings
    # Whether every level met every SLO. In a search, whether any level did. It is None without
    # SLOs, and while the run is going.
    slo_met: bool | None = None
    warnings: list[str] = []
    # A clause for each change that was made so that the server accepts the requests. It is present
    # only if there were any.
    adjustments: list[str] | msgspec.UnsetType = msgspec.UNSET
    levels: list[Level] = []
    # Only a search has this key. Its settings list the loads that it has tried.
    capacity: Capacity | msgspec.UnsetType = msgspec.UNSET

    @property
    def search(self) -> Capacity | None:
        return self.capacity if isinstance(self.capacity, Capacity) else None

    def representative_levels(self) -> list[int]:
        """The indexes of the levels to chart and compare, which is all of them in a plain run.

        A search may repeat a load. For each load, it is the last level that was not ended early.
        """
        if self.search is None:
            return list(range(len(self.levels)))
        last = {p.load: i for i, p in enumerate(self.search.probes) if not p.left_early}
        return [last[load] for load in sorted(last)]

    def unmeasured_loads(self) -> list[str]:
        """The levels that were asked for and have no measured request. A search asks for none."""
        loads = [] if self.search else self.settings.loads()
        measured = {index for index, level in enumerate(self.levels) if level.requests.total}
        return [describe_load(*load) for index, load in enumerate(loads) if index not in measured]

    @property
    def has_ended(self) -> bool:
        return self.status not in ("queued", "running")

    @classmethod
    def from_json(cls, document: str) -> "Result":
        return msgspec.json.decode(document, type=cls)

    def to_json(self) -> str:
        return json_text(self)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])


def describe_load(concurrency: int | None, rate: float | None) -> str:
    if concurrency is not None:
        return f"{concurrency} {'user' if concurrency == 1 else 'users'}"
    if rate is not None:
        return f"{rate:g} {'request' if rate == 1 else 'requests'}/s"
    return "the trace's load"
