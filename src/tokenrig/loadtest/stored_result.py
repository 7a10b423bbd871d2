"""Reads a stored result document, whole or only as far as a list of runs needs it."""

from datetime import UTC, datetime

import msgspec

from tokenrig.loadtest.capacity.document import Capacity
from tokenrig.loadtest.result import Counts, Result, Settings, Status
from tokenrig.store.runs import StoredRun

DAMAGED = (
    "The stored result of this run is damaged. Restore the database from a backup, or remove the "
    "run with 'tokenrig runs rm'."
)


class SettingsSummary(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    url: str
    endpoint: str = "chat"
    model: str | None
    concurrency: tuple[int, ...] | None = None
    rate: tuple[float, ...] | None = None
    trace: str | None = None


class LevelSummary(msgspec.Struct, frozen=True, gc=False):
    requests: Counts
    input_tokens: int | None
    output_tokens: int | None


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """A few of `Result`'s fields. The decoder skips the others without building them."""

    id: str
    name: str | None = None
    status: Status
    started_at: str
    ended_at: str | None = None
    slo_met: bool | None = None
    settings: SettingsSummary
    levels: list[LevelSummary] = []
    search: Capacity | None = msgspec.field(name="capacity", default=None)

    @classmethod
    def of(cls, result: Result) -> "Summary":
        return msgspec.json.decode(msgspec.json.encode(result), type=cls)


def read_result(run: StoredRun) -> Result:
    try:
        return Result.from_json(run.document)
    except msgspec.DecodeError:
        return damaged_result(run)


def read_summary(run: StoredRun) -> Summary:
    try:
        return msgspec.json.decode(run.document, type=Summary)
    except msgspec.DecodeError:
        return Summary.of(damaged_result(run))


def damaged_result(run: StoredRun) -> Result:
    """Replaces a result that can't be read, so that the run can still be listed and removed."""
    return Result(
        id=run.id,
        status="interrupted",
        error=DAMAGED,
        started_at=datetime.fromtimestamp(run.alive_at, UTC).isoformat(timespec="milliseconds"),
        settings=Settings(url="", model=None),
    )
