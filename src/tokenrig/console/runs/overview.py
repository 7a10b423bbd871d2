"""The page and the API calls of one run, both while it is running and afterwards."""

import importlib.util

import msgspec

from tokenrig.console.context import Principal
from tokenrig.console.queue.visible_runs import RunEntry, VisibleRuns
from tokenrig.console.rendering import Page
from tokenrig.console.runs.digest_backfill import DigestBackfill
from tokenrig.console.runs.exports import FORMATS
from tokenrig.console.runs.live_charts import LiveCharts, live_charts
from tokenrig.console.runs.paging import LevelIndex, Query
from tokenrig.console.runs.progress import RunState, run_state
from tokenrig.console.runs.run_list import summary
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.field_labels import reworded
from tokenrig.core.errors import NotFound
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.report.page.chart import Chart
from tokenrig.loadtest.report.page.levels import Cause, LevelView, causes, level_view
from tokenrig.loadtest.report.page.trends import trend_charts, ttft_parts_chart
from tokenrig.loadtest.result import Result

_SAME_MESSAGES = (
    "Every request had the same messages, which a server may answer from its cache. "
    "Random words or a dataset make prompts that differ."
)


def with_form_labels(entry: RunEntry) -> Result:
    """Replaces flags in the result's messages with the form's labels, for a run from the
    console.
    """
    result = entry.result
    if entry.job is None:
        return result
    warnings = list(map(reworded, result.warnings))
    # The tester gets the messages as a dataset of one row, and warns about that dataset.
    if msgspec.json.decode(entry.job.document, type=Test).messages:
        warnings = [_SAME_MESSAGES if "rows were not enough" in w else w for w in warnings]
    error = result.error and reworded(result.error)
    if search := result.search:
        search = msgspec.structs.replace(search, summary=reworded(search.summary))
        result = msgspec.structs.replace(result, capacity=search)
    return msgspec.structs.replace(result, warnings=warnings, error=error)


class LevelQuery(Query, frozen=True):
    # The default is the level that a capacity search chose, or else the last measured level.
    level: LevelIndex | None = None


class Live(msgspec.Struct, frozen=True):
    # The name of this field is part of the API.
    standing: RunState
    # The charts of the current level.
    charts: list[Chart]


class Details(msgspec.Struct, frozen=True, kw_only=True):
    # The levels whose charts and examples are still being prepared. Ask again.
    pending: list[int]
    trends: list[Chart]
    ttft_parts: Chart | None
    errors: list[Cause]
    level: LevelView | None


class OverviewRoutes:
    def __init__(
        self,
        visible_runs: VisibleRuns,
        digests: Digests,
        live: LiveCharts,
        backfill: DigestBackfill,
    ) -> None:
        self._visible_runs, self._digests, self._live = visible_runs, digests, live
        self._backfill = backfill
        self._has_parquet = importlib.util.find_spec("pyarrow") is not None

    def document(self, principal: Principal, run_id: str) -> Result:
        """Get a run's result document."""
        return self._visible_runs.visible(principal, run_id).result

    def live(self, principal: Principal, run_id: str) -> Live:
        """Get a run's place in the queue, or its progress and the charts of its current level."""
        return self._live_of(self._visible_runs.visible(principal, run_id))

    def details(self, principal: Principal, run_id: str, query: LevelQuery) -> Details:
        """Get a run's errors by cause, its trends, and the charts of one level."""
        return self._details(self.document(principal, run_id), query.level)[0]

    def page(self, principal: Principal, run_id: str, query: LevelQuery) -> Page:
        entry = self._visible_runs.visible(principal, run_id)
        result = with_form_labels(entry)
        details, views = self._details(result, query.level)
        # The live charts start empty. The page fetches their points as soon as it loads.
        blank = live_charts(result.settings) if result.status == "running" else []
        charts = [*blank, *details.trends, *filter(None, [details.ttft_parts])]
        if view := details.level:
            charts += [*view.histograms, *view.timelines]
        variables = {
            **self._state(result, details.pending),
            "run": summary(entry),
            "live": Live(run_state(self._visible_runs, entry), blank),
            "views": views,
            "view": view,
            "causes": details.errors,
            "trends": details.trends,
            "ttft_parts": details.ttft_parts,
            "charts": charts,
            "formats": FORMATS,
            "has_parquet": self._has_parquet,
        }
        return Page("runs/run.html", variables)

    def live_part(self, principal: Principal, run_id: str) -> Page:
        entry = self._visible_runs.visible(principal, run_id)
        state = self._state(entry.result, self._backfill.pending(entry.result))
        return Page("runs/update.html", {**state, "live": self._live_of(entry)})

    def _state(self, result: Result, pending: list[int]) -> dict[str, object]:
        """An open page polls this, and reloads itself when `state` changes."""
        stuck = bool(pending) and self._backfill.has_failed(result)
        state = f"{result.status} {len(result.levels)} {len(pending)} {stuck}"
        return {"result": result, "pending": pending, "stuck": stuck, "state": state}

    def _live_of(self, entry: RunEntry) -> Live:
        charts = self._live.charts(entry.result) if entry.result.status == "running" else []
        return Live(run_state(self._visible_runs, entry), charts)

    def _details(self, result: Result, chosen: int | None) -> tuple[Details, list[LevelView]]:
        indexes = range(len(result.levels))
        if chosen is None and result.search:
            chosen = result.search.level
        if chosen is None:
            chosen = max(
                indexes, key=lambda i: (bool(result.levels[i].duration_s), i), default=None
            )
        elif chosen not in indexes:
            raise NotFound(f"This run has no figures for level {chosen}. Levels count from 0.")
        pending, views = self._backfill.pending(result), []
        for index in indexes:
            ready = index not in pending
            incidents = self._digests.incidents(result, index) if ready else None
            samples = self._digests.samples(result, index) if ready and index == chosen else None
            views.append(level_view(result, index, incidents, samples))
        details = Details(
            pending=pending,
            trends=trend_charts(result),
            ttft_parts=ttft_parts_chart(result),
            errors=causes(views),
            level=None if chosen is None else views[chosen],
        )
        return details, views
