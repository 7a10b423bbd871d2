"""A chart as plain data of bounded size. `templates/charts.js` draws it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy
from numpy.typing import ArrayLike

# Steps have one more x than y: the edges of their periods.
Mark = Literal["line", "curve", "steps", "points", "bars", "outline", "stack"]
Colour = Literal["main", "tail", "third", "fourth", "fifth", "bad", "baseline"]

THIS_RUN = "This run"
BASELINE = "Baseline"


class RunStyle(NamedTuple):
    """The name and colour that tell one run from the others in a chart."""

    name: str
    colour: Colour
    # Goes before a count in a chart's note, as in "3 of the baseline's 200 requests".
    possessive: str


THIS_RUN_STYLE = RunStyle(THIS_RUN, "main", "")
BASELINE_STYLE = RunStyle(BASELINE, "baseline", "the baseline’s ")


class Series(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    mark: Mark
    x: Sequence[float | str]
    y: list[float]
    colour: Colour = "main"
    dashed: bool = False
    # For each point: what to say under the pointer, and what to print beside it.
    hints: list[str] = []
    labels: list[str] = []


class Chart(msgspec.Struct, frozen=True):
    id: str
    title: str
    x_title: str
    y_title: str
    series: list[Series]
    # What a reader would otherwise misread, such as that points were left out.
    note: str | None = None


def rounded(values: ArrayLike) -> list[float]:
    return [float(f"{value:.7g}") for value in numpy.asarray(values, float).tolist()]
