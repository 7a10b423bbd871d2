"""The document that `tune --json` writes. Its fields are public: add new ones, but rename none."""

from typing import Any, Literal

import msgspec

from tokenrig.loadtest.result import Verdict

# The bits of one weight or KV cache value. Any other format is the model file's own.
BITS: dict[str | None, int] = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8, "q4_0": 4}

# A search that was killed leaves "unfinished" in its file.
Status = Literal["unfinished", "interrupted", "completed"]
State = Literal[
    "measured",
    # It was cut short: it was far behind the leader, or the final was due.
    "dropped",
    "low_quality",
    "failed",
    "not_tried",
]


class Candidate(msgspec.Struct, frozen=True):
    """One combination of the tuned settings. None means that the engine or the model fixes it."""

    engine: str
    weights: str | None = None
    cache_type: str | None = None
    slots: int | None = None
    batch_tokens: int | None = None
    threads: int | None = None
    speculation: bool | None = None

    @property
    def family(self) -> tuple[str, str | None]:
        return self.engine, self.weights

    @property
    def numerics(self) -> tuple[str, str | None, str | None]:
        """The settings that affect the model's output, and so its agreement."""
        return self.engine, self.weights, self.cache_type


TUNED_SETTINGS = Candidate.__struct_fields__[1:]


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    # Screening is round 0. The trials of one round have the same prompts.
    round: int
    output_tokens_per_s: float
    requests: int
    duration_s: float
    ttft_p95_ms: float | None = None
    tpot_p95_ms: float | None = None
    slos: list[Verdict] = []
    # The largest ratio of a figure to its SLO's bound.
    strain: float = 0

    @property
    def met(self) -> bool:
        return all(verdict.met for verdict in self.slos)


class Row(msgspec.Struct, frozen=True, kw_only=True):
    candidate: Candidate
    present: bool = False
    state: State = "measured"
    reason: str | None = None
    agreement: float | None = None
    # What it took to start, and to measure its agreement.
    start_s: float | None = None
    agreement_s: float = 0
    trials: tuple[Trial, ...] = ()
    # A trial from a round that other candidates did not finish. The ranking ignores it.
    unmatched: Trial | None = None


class RankedRow(msgspec.Struct, frozen=True):
    """The position of a measured row in the ranking."""

    row: int
    output_tokens_per_s: float
    slo_met: bool
    # Its speed relative to the first place: the median over the rounds in which both ran.
    ratio: float
    # Whether the measurements can't tell it from the fastest.
    tied: bool


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    id: str
    status: Status
    model: str
    workload: dict[str, Any]
    budget_s: float
    elapsed_s: float
    min_agreement: float
    # The unquantized candidate that agreement is measured against, and over how many tokens.
    reference: Candidate | None
    agreement_tokens: int | None
    rows: list[Row]
    ranking: list[RankedRow]
    # The winner's index in `rows`, and its settings.
    winner: int | None
    configuration: dict[str, Any] | None
    notes: list[str]
