"""A run's requests, a page at a time."""

from typing import Annotated, Literal

import msgspec

from tokenrig.console.context import Principal
from tokenrig.console.queue.visible_runs import VisibleRuns
from tokenrig.console.rendering import Page
from tokenrig.console.runs.paging import LevelIndex, PageNumber, PageSize, Paging, Query
from tokenrig.console.runs.run_list import summary
from tokenrig.loadtest.result import Result, describe_load
from tokenrig.store.records import CANCELLED, OK, Record
from tokenrig.store.requests import FAILED, RequestFilter, RequestStore


class RequestsQuery(Query, frozen=True):
    level: LevelIndex | None = None
    # ok, failed, cancelled, or a cause such as http_429.
    outcome: Annotated[str, msgspec.Meta(max_length=200, pattern=r"^[^\x00]*$")] | None = None
    sort: Literal[
        "start_s",
        "user",
        "ttft_ms",
        "tpot_ms",
        "longest_gap_ms",
        "elapsed_ms",
        "input_tokens",
        "output_tokens",
        "chunk_count",
    ] = "start_s"
    order: Literal["asc", "desc"] = "asc"
    page: PageNumber = 1
    size: PageSize = 50


class RequestSummary(msgspec.Struct, frozen=True):
    """`level`, `warmup` and `number` are its key within the run."""

    level: int
    warmup: bool
    number: int
    user: int
    turn: int
    outcome: str
    detail: str | None
    start_s: float
    ttft_ms: float | None
    tpot_ms: float | None
    longest_gap_ms: float | None
    elapsed_ms: float
    input_tokens: int | None
    output_tokens: int | None
    chunk_count: int | None

    @classmethod
    def of(cls, record: Record) -> "RequestSummary":
        return cls(*(getattr(record, name) for name in cls.__struct_fields__))


class RequestList(msgspec.Struct, frozen=True):
    requests: list[RequestSummary]
    paging: Paging


class RequestListRoutes:
    def __init__(self, visible_runs: VisibleRuns, store: RequestStore) -> None:
        self._visible_runs, self._store = visible_runs, store

    def listed(self, principal: Principal, run_id: str, query: RequestsQuery) -> RequestList:
        """List a run's requests, those of warm-ups included."""
        return self._find(self._visible_runs.visible(principal, run_id).result, query)

    def page(self, principal: Principal, run_id: str, query: RequestsQuery) -> Page:
        entry = self._visible_runs.visible(principal, run_id)
        result = entry.result
        outcomes = {OK: "Succeeded", FAILED: "Failed, for any cause", CANCELLED: "Cancelled"}
        causes = {cause for level in result.levels for cause in level.errors}
        for cause in sorted(causes | {query.outcome or OK}):
            outcomes.setdefault(cause, cause)
        variables = {
            "run": summary(entry),
            "query": query,
            "found": self._find(result, query),
            "loads": [describe_load(*load) for load in result.settings.loads()],
            "outcomes": outcomes,
        }
        return Page("runs/requests.html", variables)

    def _find(self, result: Result, query: RequestsQuery) -> RequestList:
        selection = RequestFilter(result.id, query.level, outcome=query.outcome)
        paging = Paging.of(query.page, query.size, self._count(result, selection))
        records = self._store.page(
            selection,
            query.sort,
            descending=query.order == "desc",
            skip=paging.skip,
            size=query.size,
        )
        return RequestList(list(map(RequestSummary.of, records)), paging)

    def _count(self, result: Result, selection: RequestFilter) -> int:
        """Takes the count from the result if it can, since the outcome column has no index."""
        if result.status != "completed" or selection.outcome not in (OK, FAILED, CANCELLED):
            return self._store.count(selection)
        return sum(
            getattr(counts, selection.outcome)
            for index, level in enumerate(result.levels)
            if selection.level in (None, index)
            for counts in (level.requests, level.warmup_requests)
        )
