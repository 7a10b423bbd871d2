"""One run: as it goes, and afterwards."""

import importlib.util

import msgspec

from tokenrig.console.context import Person
from tokenrig.console.queue.visible_runs import Entry, VisibleRuns
from tokenrig.console.rendering import Page
from tokenrig.console.runs.digest_backfill import Backfill
from tokenrig.console.runs.exports import FORMATS
from tokenrig.console.runs.live_charts import LiveCharts, live_charts
from tokenrig.console.runs.paging import LevelIndex, Query
from tokenrig.console.runs.progress import Standing, standing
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


def with_the_forms_words(entry: Entry) -> Result:
    """A run from the command line keeps its flags."""
    result = entry.result
    if entry.job is None:
        return result
    warnings = list(map(reworded, result.warnings))
    # To the tester they are a dataset of one row.
    if msgspec.json.decode(entry.job.document, type=Test).messages:
        warnings = [_SAME_MESSAGES if "rows were not enough" in w else w for w in warnings]
    error = result.error and reworded(result.error)
    if search := result.search:
        search = msgspec.structs.replace(search, summary=reworded(search.summary))
        result = msgspec.structs.replace(result, capacity=search)
    return msgspec.structs.replace(result, warnings=warnings, error=error)


class LevelQuery(Query, frozen=True):
    # By default, a search's answer, or else the last in which requests were measured.
    level: LevelIndex | None = None


class Live(msgspec.Struct, frozen=True):
    standing: Standing
    # Of the level that is going.
    charts: list[Chart]


class Details(msgspec.Struct, frozen=True, kw_only=True):
    # The levels whose charts and examples are still being prepared. Ask again.
    pending: list[int]
    trends: list[Chart]
    ttft_parts: Chart | None
    errors: list[Cause]
    level: LevelView | None


class Overview:
    def __init__(
        self, board: VisibleRuns, digests: Digests, live: LiveCharts, backfill: Backfill
    ) -> None:
        self._board, self._digests, self._live = board, digests, live
        self._backfill = backfill
        self._has_parquet = importlib.util.find_spec("pyarrow") is not None

    def document(self, person: Person, run_id: str) -> Result:
        """Get a run's result document."""
        return self._board.visible(person, run_id).result

    def live(self, person: Person, run_id: str) -> Live:
        """Get a run's place in the queue, or its progress and the charts of its current level."""
        return self._live_of(self._board.visible(person, run_id))

    def details(self, person: Person, run_id: str, query: LevelQuery) -> Details:
        """Get a run's errors by cause, its trends, and the charts of one level."""
        return self._details(self.document(person, run_id), query.level)[0]

    def page(self, person: Person, run_id: str, query: LevelQuery) -> Page:
        entry = self._board.visible(person, run_id)
        result = with_the_forms_words(entry)
        details, views = self._details(result, query.level)
        # The page asks for their points as soon as it shows.
        blank = live_charts(result.settings) if result.status == "running" else []
        charts = [*blank, *details.trends, *filter(None, [details.ttft_parts])]
        if view := details.level:
            charts += [*view.histograms, *view.timelines]
        context = {
            **self._state(result, details.pending),
            "run": summary(entry),
            "live": Live(standing(self._board, entry), blank),
            "views": views,
            "view": view,
            "causes": details.errors,
            "trends": details.trends,
            "ttft_parts": details.ttft_parts,
            "charts": charts,
            "formats": FORMATS,
            "has_parquet": self._has_parquet,
        }
        return Page("runs/run.html", context)

    def live_part(self, person: Person, run_id: str) -> Page:
        entry = self._board.visible(person, run_id)
        state = self._state(entry.result, self._backfill.pending(entry.result))
        return Page("runs/update.html", {**state, "live": self._live_of(entry)})

    def _state(self, result: Result, pending: list[int]) -> dict[str, object]:
        """When `state` changes, an open page loads itself again."""
        stuck = bool(pending) and self._backfill.has_failed(result)
        state = f"{result.status} {len(result.levels)} {len(pending)} {stuck}"
        return {"result": result, "pending": pending, "stuck": stuck, "state": state}

    def _live_of(self, entry: Entry) -> Live:
        charts = self._live.charts(entry.result) if entry.result.status == "running" else []
        return Live(standing(self._board, entry), charts)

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
