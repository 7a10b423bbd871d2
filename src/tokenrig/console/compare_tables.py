"""An overlay's comparisons, turned so that each run is a column."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tokenrig.console.compare_overlay import Overlay
from tokenrig.loadtest.metrics.comparison import ERROR_SHARE, TITLES, Change, LevelPair
from tokenrig.loadtest.report.page.facts_settings import label, values_of
from tokenrig.loadtest.report.page.formatting import figure, level_name, percent
from tokenrig.loadtest.result import Settings

VERDICTS = {
    "worse": "worse",
    "better": "better",
    "noise": "no clear difference",
    "too_few_samples": "too few requests",
}
_UNITS = {"output_tokens_per_s": " tokens/s", "requests_per_s": " req/s", "goodput_per_s": " req/s"}


class Cell(NamedTuple):
    value: str
    verdict: str
    change: str | None
    interval: str | None


class Row(NamedTuple):
    title: str
    baseline: str
    # None for a run that lacks the figure or the level.
    cells: list[Cell | None]


class Tab(NamedTuple):
    level: int
    name: str
    worse: int


def change_rows(overlay: Overlay) -> list[Row]:
    columns = [
        {
            (change.figure, change.statistic or ""): change
            for pair in comparison.levels
            if pair.a_level == overlay.level
            for change in pair.changes
        }
        for comparison in overlay.comparisons
    ]
    anyones = {key: change for column in columns for key, change in column.items()}
    return [
        Row(
            f"{TITLES[key[0]].removesuffix('/s')} {key[1]}".strip(),
            _amount(key[0], anyones[key].a),
            [_cell(column[key]) if key in column else None for column in columns],
        )
        for key in sorted(anyones, key=lambda key: (list(TITLES).index(key[0]), key[1]))
    ]


def level_tabs(overlay: Overlay) -> list[Tab]:
    pairs = [pair for comparison in overlay.comparisons for pair in comparison.levels]
    return [
        Tab(index, level_name(level), tally(here)["worse"])
        for index, level in enumerate(overlay.runs[0].levels)
        if (here := [pair for pair in pairs if pair.a_level == index])
    ]


def tally(pairs: Iterable[LevelPair]) -> Counter[str]:
    return Counter(change.verdict for pair in pairs for change in pair.changes)


def differing_settings(overlay: Overlay) -> dict[str, list[str]]:
    names = {each.setting for comparison in overlay.comparisons for each in comparison.differences}
    return {label(n): values_of(overlay.runs, n) for n in Settings.__struct_fields__ if n in names}


def _cell(change: Change) -> Cell:
    by, interval = (None if text == "-" else text for text in change.cells()[2:4])
    return Cell(_amount(change.figure, change.b), change.verdict, by, interval)


def _amount(name: str, value: float) -> str:
    return percent(value) if name == ERROR_SHARE else figure(value, _UNITS.get(name, " ms"))
