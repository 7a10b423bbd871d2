"""The routes that read runs. Those that start, stop and delete them are the queue's."""

from tokenrig.console.context import ConsoleContext
from tokenrig.console.queue.visible_runs import VisibleRuns
from tokenrig.console.route import Route
from tokenrig.console.runs.digest_backfill import DigestBackfill
from tokenrig.console.runs.exports import MEDIA_TYPES, ExportRoutes
from tokenrig.console.runs.live_charts import LiveCharts
from tokenrig.console.runs.overview import OverviewRoutes
from tokenrig.console.runs.request_detail import RequestDetailRoutes
from tokenrig.console.runs.request_list import RequestListRoutes
from tokenrig.console.runs.run_list import RunListRoutes
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.store.requests import RequestStore


def run_routes(context: ConsoleContext, backfill: DigestBackfill) -> list[Route]:
    visible_runs, store = VisibleRuns(context), RequestStore(context.database)
    listing, requests, request = (
        RunListRoutes(visible_runs),
        RequestListRoutes(visible_runs, store),
        RequestDetailRoutes(visible_runs, store),
    )
    overview = OverviewRoutes(visible_runs, Digests(context.database), LiveCharts(store), backfill)
    download, files = ExportRoutes(visible_runs).download, tuple(MEDIA_TYPES.values())
    return [
        Route("GET", "/", listing.page, "user"),
        Route("GET", "/console", listing.page, "user"),
        Route("GET", "/console/runs", listing.page, "user"),
        Route("GET", "/console/runs/{run_id}", overview.page, "user"),
        Route("GET", "/console/runs/{run_id}/live", overview.live_part, "user"),
        Route("GET", "/console/runs/{run_id}/requests", requests.page, "user"),
        Route("GET", "/console/runs/{run_id}/request", request.page, "user"),
        Route("GET", "/api/runs", listing.runs, "user"),
        Route("GET", "/api/runs/{run_id}", overview.document, "user"),
        Route("GET", "/api/runs/{run_id}/live", overview.live, "user"),
        Route("GET", "/api/runs/{run_id}/details", overview.details, "user"),
        Route("GET", "/api/runs/{run_id}/requests", requests.listed, "user"),
        Route("GET", "/api/runs/{run_id}/request", request.detail, "user"),
        Route("GET", "/api/runs/{run_id}/export", download, "user", gives=files),
    ]
