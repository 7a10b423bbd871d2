"""A comparison as plain text."""

import json
import textwrap

from tokenrig.cli.render.columns import columns, one_line
from tokenrig.loadtest.metrics.comparison_document import Comparison, Difference
from tokenrig.loadtest.model_names import measured_model
from tokenrig.loadtest.result import Result

_WIDTH = 80
_LONGEST_SETTING = 60
_LEGEND = (
    "Changes are from A to B. The intervals hold all at once with 95% confidence. They show the "
    "noise within these two runs, and not the drift from one run to the next."
)


def render_comparison(comparison: Comparison, a: Result, b: Result) -> str:
    lines = [_heading("A", a), _heading("B", b)]
    for pair in comparison.levels:
        if pair.changes:
            rows = [(change.title, *change.cells()) for change in pair.changes]
            titles = (f"At {pair.label}", "A", "B", "Change", "95% interval", "Verdict")
            lines += ["", *columns([titles, *rows], "<>>>><")]
    if comparison.differences:
        lines += ["", "Settings that differ:"]
        lines += [f"  {render_difference(each)}" for each in comparison.differences]
    compared = any(pair.changes for pair in comparison.levels)
    notes = [_LEGEND if compared else "Nothing could be compared."]
    notes += [f"Note: {note}" for note in comparison.notes]
    if comparison.failures == []:
        notes.append("Passed: no figure is worse beyond both the noise and the tolerance.")
    notes += [f"Failed: {failure}" for failure in comparison.failures or ()]
    lines.append("")
    for note in notes:
        lines += textwrap.wrap(one_line(note), _WIDTH, subsequent_indent="  ")
    return "\n".join(lines)


def render_difference(difference: Difference) -> str:
    return f"{difference.setting}: {_value(difference.a)} -> {_value(difference.b)}"


def _heading(letter: str, run: Result) -> str:
    name = f" ({run.name})" if run.name else ""
    return one_line(f"{letter}: {run.id}{name}, {measured_model(run)} at {run.settings.url}")


def _value(value: object) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return one_line(text, _LONGEST_SETTING)
