"""The list of runs."""

from typing import Annotated

import msgspec

from tokenrig.console.context import Principal
from tokenrig.console.queue.visible_runs import RunEntry, VisibleRuns
from tokenrig.console.rendering import Page
from tokenrig.console.runs.paging import PageNumber, PageSize, Paging, Query
from tokenrig.console.runs.progress import run_state
from tokenrig.loadtest.capacity.summary_text import headline
from tokenrig.loadtest.report.page.facts import best_level
from tokenrig.loadtest.result import Counts, Settings, Status, describe_load

_MOST_RUNNING = 20
_MOST_QUEUED = 5

_Words = Annotated[str, msgspec.Meta(max_length=200, pattern=r"^[^\x00]*$")]


class RunsQuery(Query, frozen=True):
    # Part of a name, a model or an id.
    search: _Words | None = None
    status: Status | None = None
    test_id: _Words | None = None
    page: PageNumber = 1
    size: PageSize = 25


class Best(msgspec.Struct, frozen=True):
    """The least load at which the run came near its highest throughput."""

    load: str
    requests_per_s: float | None
    output_tokens_per_s: float | None
    ttft_p50_ms: float | None
    latency_p50_ms: float | None


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str | None
    status: Status
    started_at: str
    ended_at: str | None
    model: str | None
    load: str
    # The sum over the levels that have ended.
    requests: Counts
    best: Best | None
    slo_met: bool | None
    tester_limited: bool
    from_command_line: bool
    test_id: str | None
    owner: str | None


class RunList(msgspec.Struct, frozen=True):
    runs: list[RunSummary]
    paging: Paging


class RunListRoutes:
    def __init__(self, visible_runs: VisibleRuns) -> None:
        self._visible_runs = visible_runs

    def runs(self, principal: Principal, query: RunsQuery) -> RunList:
        """List the runs that you may see, newest first."""
        entries, total = self._visible_runs.listing(
            principal,
            test_id=query.test_id,
            status=query.status,
            search=query.search,
            offset=min((query.page - 1) * query.size, 2**31),
            limit=query.size,
        )
        return RunList(list(map(summary, entries)), Paging.of(query.page, query.size, total))

    def page(self, principal: Principal, query: RunsQuery) -> Page:
        visible_runs, found = self._visible_runs, self.runs(principal, query)
        running, _ = visible_runs.listing(principal, status="running", limit=_MOST_RUNNING)
        _, queued = visible_runs.listing(principal, status="queued", limit=0)
        next_up, _ = visible_runs.listing(
            principal, status="queued", offset=max(0, queued - _MOST_QUEUED), limit=_MOST_QUEUED
        )
        active = [(summary(e), run_state(visible_runs, e)) for e in (*running, *reversed(next_up))]
        variables = {"query": query, "found": found, "active": active}
        return Page("runs/list.html", variables | {"more_queued": queued - len(next_up)})


def summary(entry: RunEntry) -> RunSummary:
    result, job = entry
    counts = (msgspec.structs.astuple(level.requests) for level in result.levels)
    best = None
    if level := best_level(result):
        medians = (times.p50 if times else None for times in (level.ttft_ms, level.latency_ms))
        best = Best(level.label, level.requests_per_s, level.output_tokens_per_s, *medians)
    return RunSummary(
        id=result.id,
        name=result.name,
        status=result.status,
        started_at=result.started_at,
        ended_at=result.ended_at,
        model=result.settings.model,
        load=f"Capacity: {headline(result.search)}" if result.search else _load(result.settings),
        requests=Counts(*map(sum, zip(*counts, strict=True))),
        best=best,
        slo_met=result.slo_met,
        tester_limited=any(level.client.limited for level in result.levels),
        from_command_line=job is None,
        test_id=job.test_id if job else None,
        owner=job.owner_name if job else None,
    )


def _load(settings: Settings) -> str:
    *earlier, last = settings.loads()
    numbers = [f"{users or rate:g}" for users, rate in earlier]
    if len(numbers) > 4:
        numbers[2:] = ["…"]
    return ", ".join([*numbers, describe_load(*last)])
