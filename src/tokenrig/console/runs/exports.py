"""The download of a run's result, report, requests or chunks."""

import asyncio
import re
from typing import Literal

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tokenrig.console.context import Principal
from tokenrig.console.queue.visible_runs import VisibleRuns
from tokenrig.console.route import RequestSchema
from tokenrig.console.runs.export_worker import ExportTask, ExportWorker
from tokenrig.core.errors import InvalidInput, Unavailable
from tokenrig.loadtest.result import Result

MEDIA_TYPES = {
    "json": "application/json",
    "html": "text/html",
    "csv": "text/csv",
    "jsonl": "application/jsonl",
    "parquet": "application/vnd.apache.parquet",
}
_OF_ROWS = ("csv", "jsonl", "parquet")
FORMATS = {"result": ("json",), "report": ("html",), "requests": _OF_ROWS, "chunks": _OF_ROWS}
_MOST_AT_ONCE = 6


class ExportQuery(RequestSchema, frozen=True):
    what: Literal["result", "report", "requests", "chunks"] = "result"
    # The default is the first format that `FORMATS` lists for `what`.
    format: Literal["json", "html", "csv", "jsonl", "parquet"] | None = None


class ExportRoutes:
    def __init__(self, visible_runs: VisibleRuns) -> None:
        self._visible_runs = visible_runs
        self._workers: set[ExportWorker] = set()

    async def download(self, principal: Principal, run_id: str, query: ExportQuery) -> Response:
        """Download a run's result, its HTML report, or a row for each request or chunk."""
        result, _ = await asyncio.to_thread(self._visible_runs.visible, principal, run_id)
        what, offered = query.what, FORMATS[query.what]
        if (kind := query.format or offered[0]) not in offered:
            raise InvalidInput(
                f"'{what}' is not offered as {kind}. Choose {' or '.join(offered)}.", param="format"
            )
        headers = {
            "content-disposition": f'attachment; filename="{_stem(result)}-{what}.{kind}"',
            "content-type": MEDIA_TYPES[kind],
        }
        if what == "result":
            return Response(result.to_json(), headers=headers)
        if len(self._workers) >= _MOST_AT_ONCE:
            raise Unavailable(
                f"{_MOST_AT_ONCE} exports are going on. Try again when one has ended.",
                code="too_many_exports",
            )
        worker = ExportWorker(ExportTask(result.id, what, kind))
        self._workers.add(worker)
        download = _Download(worker, self._workers, headers)
        try:
            await worker.accepted()
        except BaseException:
            download.close()
            raise
        return download


class _Download(StreamingResponse):
    """A response that kills its worker when it ends, even if the client disconnects."""

    def __init__(
        self, worker: ExportWorker, workers: set[ExportWorker], headers: dict[str, str]
    ) -> None:
        super().__init__(worker.pieces(), headers=headers)
        self._worker, self._workers = worker, workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.close()

    def close(self) -> None:
        self._workers.discard(self._worker)
        self._worker.close()


def _stem(result: Result) -> str:
    words = re.findall("[A-Za-z0-9]+", f"{(result.name or '')[:60]} {result.id}")
    return "-".join(words)
