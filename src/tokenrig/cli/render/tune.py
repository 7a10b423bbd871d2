"""A search's progress and findings as plain text."""

import textwrap
from collections.abc import Iterator

from tokenrig.cli.render.columns import columns, one_line
from tokenrig.cli.render.result import number
from tokenrig.cli.render.text import printable
from tokenrig.config.editing import model_text
from tokenrig.loadtest.result import describe_load
from tokenrig.tuning.document import TUNED_SETTINGS, Candidate, Findings, RankedRow, Row, Trial
from tokenrig.tuning.ranking import deciding_trials, median_metric

_WIDTH = 100
_TITLES = ("", "Engine", "Weights", "Cache", "Slots", "Batch", "Threads", "Spec", "Agree")
_METRIC_TITLES = ("Tok/s", "Ratio", "TTFT", "TPOT", "Runs", "")
_STATES = {"dropped": "dropped", "low_quality": "left out", "failed": "failed"}


def describe(candidate: Candidate) -> str:
    values = ((knob, getattr(candidate, knob)) for knob in TUNED_SETTINGS)
    settings = (f"{knob}={str(value).lower()}" for knob, value in values if value)
    return " ".join((candidate.engine, *settings))


def progress_line(row: Row, trial: Trial | None) -> str:
    if trial is None:
        return one_line(f"{describe(row.candidate)}: {_STATES[row.state]}. {row.reason}")
    stage = f"final {trial.round}: " if trial.round else ""
    missed = ", ".join(verdict.slo for verdict in trial.slos if not verdict.met)
    outcome = f"{number(trial.output_tokens_per_s)} tok/s" + f", missed {missed}" * bool(missed)
    return f"{stage}{describe(row.candidate)}: {outcome}"


def render(findings: Findings) -> str:
    load = describe_load(findings.workload["concurrency"], None)
    cut = "" if findings.status == "completed" else ", interrupted"
    lines = ["", f"{findings.model} at {load}: {findings.elapsed_s:.0f} s{cut}", ""]
    places = {place.row: place for place in findings.ranking}
    order = [*places, *(i for i in range(len(findings.rows)) if i not in places)]
    shown = [(findings.rows[i], places.get(i)) for i in order]
    shown = [(row, place) for row, place in shown if row.state != "not_tried" or row.present]
    cells = [_cells(n, row, place) for n, (row, place) in enumerate(shown, 1)]
    lines += [*columns([(*_TITLES, *_METRIC_TITLES), *cells], "><<<>>><>>>>>><"), ""]
    reasons = (f"{n}: {why}" for n, (row, _) in enumerate(shown, 1) if (why := _reason(row)))
    for note in (*_legend(findings), *reasons, *_not_tried(findings), *findings.notes):
        lines += _wrap(note)
    lines += ["", *_wrap(verdict(findings))]
    if findings.configuration is not None:
        lines += ["", model_text(findings.model, findings.configuration).rstrip()]
    return printable("\n".join(lines))


def verdict(findings: Findings) -> str:
    if not findings.ranking:
        return "No candidate was measured and good enough, so there is no winner."
    if findings.winner is None:
        return "No candidate met the SLOs. Row 1 came nearest. Loosen them, or lower --concurrency."
    winner = findings.rows[findings.winner]
    said = "Row 1 is the best" + (" so far" * (findings.status != "completed"))
    present = next((p for p in findings.ranking if findings.rows[p.row].present), None)
    if winner.present:
        said += ": the present configuration"
    elif present is not None:
        said += f", at {1 / present.ratio:.2f} times the present configuration's speed"
    said += "."
    if tied := [str(n) for n, place in enumerate(findings.ranking, 1) if place.tied and n > 1]:
        why = "it needs no change" if winner.present else "none has a higher quality"
        rows = f"row{'s' * (len(tied) > 1)} {', '.join(tied)}"
        said += f" It ties with {rows}, and wins as {why}."
    if not any(trial.round for trial in winner.trials):
        said += " It ran in no final, so this rests on one trial."
    return said


def _cells(n: int, row: Row, place: RankedRow | None) -> list[str]:
    c = row.candidate
    settings = [c.engine, c.weights or "file's", c.cache_type, c.slots, c.batch_tokens, c.threads]
    speculation = None if c.speculation is None else "on" if c.speculation else "off"
    agreement = None if row.agreement is None else f"{row.agreement:.1%}"
    marks = ["present"] * row.present
    if place is None:
        marks.append(_STATES.get(row.state, "not tried"))
    else:
        marks += ["tie"] * place.tied + ["missed SLO"] * (not place.slo_met)
    metrics = [
        number(median_metric(row, "output_tokens_per_s")),
        place and f"{place.ratio:.2f}",
        number(median_metric(row, "ttft_p95_ms")),
        number(median_metric(row, "tpot_p95_ms")),
        len(row.trials),
    ]
    values = (n, *settings, speculation, agreement, *metrics, ", ".join(marks))
    return ["-" if value is None else str(value) for value in values]


def _legend(findings: Findings) -> Iterator[str]:
    if findings.ranking:
        yield "Ratio: to row 1, the median over the rounds of both. TTFT and TPOT: p95, in ms."
    if any(row.trials and row.candidate.cache_type is None for row in findings.rows):
        yield "A Cache of - is the engine's own: 16 bits or more, unless its args say otherwise."
    if findings.reference is not None:
        yield (
            f"Agree: of {findings.agreement_tokens} next tokens, those that the unquantized model "
            f"also chose (on {findings.reference.engine}). Under {findings.min_agreement:.0%} is "
            "left out."
        )


def _reason(row: Row) -> str | None:
    missed = {v.slo: v for trial in deciding_trials(row) for v in trial.slos if not v.met}
    if row.reason or not missed:
        return row.reason
    misses = (f"{slo} (was {number(verdict.value)})" for slo, verdict in missed.items())
    trials = deciding_trials(row)
    count = f"{sum(not trial.met for trial in trials)} of {len(trials)}"
    return f"In {count} trials it missed {', '.join(misses)}."


def _not_tried(findings: Findings) -> Iterator[str]:
    if left := [row.candidate for row in findings.rows if row.state == "not_tried"]:
        yield "Not tried, for lack of time:" + "".join(f"\n  {describe(c)}" for c in left)


def _wrap(text: str) -> list[str]:
    first, *listed = text.split("\n")
    return [*textwrap.wrap(first, _WIDTH, subsequent_indent="  ", break_on_hyphens=False), *listed]
