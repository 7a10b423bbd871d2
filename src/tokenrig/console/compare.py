"""The page and the call that compare runs."""

from typing import Annotated
from urllib.parse import urlencode

from msgspec import Meta

from tokenrig.console import compare_tables
from tokenrig.console.compare_overlay import LOOKS, Overlay, overlay
from tokenrig.console.context import Site
from tokenrig.console.context_person import Person
from tokenrig.console.queue.visible_runs import Board
from tokenrig.console.rendering import Page
from tokenrig.console.route import Route, Shape
from tokenrig.console.runs.digest_backfill import Backfill
from tokenrig.core.errors import InvalidInput, Unavailable
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.result import Result

_OFFERED = 20


class Picked(Shape, frozen=True):
    run: list[str] = []
    level: Annotated[int, Meta(description="The index of a level of the baseline.")] | None = None


class Compare:
    def __init__(self, site: Site, backfill: Backfill) -> None:
        self._backfill = backfill
        self._board, self._digests = Board(site), Digests(site.database)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/console/compare", self.compare_page, "user"),
            Route("GET", "/api/compare", self.compare_runs, "user"),
        ]

    def compare_runs(self, person: Person, query: Picked) -> Overlay:
        """Compare two to five runs with the first: changes with intervals, and overlaid charts."""
        runs = self._visible(person, query)
        if len(runs) < 2:
            raise InvalidInput("Name two different runs or more: ?run=A&run=B.", param="run")
        if self._is_preparing(runs):
            busy = Unavailable(
                "A large run is being read for the first time. Ask again shortly.",
                code="run_preparing",
            )
            busy.retry_after = 2
            raise busy
        return overlay(self._digests, runs, query.level)

    def compare_page(self, person: Person, query: Picked) -> Page:
        runs = self._visible(person, query)
        if len(runs) < 2:
            entries, _ = self._board.listing(person, limit=_OFFERED)
            others = [e.result for e in entries if e.result.levels and e.result.id not in query.run]
            return Page("compare/choose.html", {"runs": runs, "others": others, "most": len(LOOKS)})
        if self._is_preparing(runs):
            return Page("compare/preparing.html")
        shown = overlay(self._digests, runs, query.level)
        context = {
            "overlay": shown,
            "looks": LOOKS[: len(runs)],
            "tallies": [
                compare_tables.tally(comparison.levels) for comparison in shown.comparisons
            ],
            "tabs": compare_tables.level_tabs(shown),
            "rows": compare_tables.change_rows(shown),
            "differing": compare_tables.differing_settings(shown),
            "notes": list(dict.fromkeys(n for each in shown.comparisons for n in each.notes)),
            "verdicts": compare_tables.VERDICTS,
            "address": _address,
        }
        return Page("compare/overlay.html", context)

    def _is_preparing(self, runs: list[Result]) -> bool:
        """A run whose digests can't be stored is read now instead, however long that takes."""
        pending = [run for run in runs if self._backfill.pending(run)]
        return not all(map(self._backfill.has_failed, pending))

    def _visible(self, person: Person, query: Picked) -> list[Result]:
        ids = list(dict.fromkeys(query.run))
        if len(ids) > len(LOOKS):
            raise InvalidInput(
                f"At most {len(LOOKS)} runs can be compared at once, and these are {len(ids)}. "
                "Choose fewer.",
                param="run",
            )
        return [self._board.visible(person, run_id).result for run_id in ids]


def _address(ids: list[str]) -> str:
    return f"/console/compare?{urlencode({'run': ids}, doseq=True)}"
