"""A result as plain text, in brief or with every statistic."""

import textwrap
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, astuple

from tokenrig.cli.render.columns import aligned, column_widths, columns
from tokenrig.cli.render.text import printable
from tokenrig.loadtest.capacity import summary_text
from tokenrig.loadtest.capacity.document import Capacity
from tokenrig.loadtest.metrics.definitions import SUMMARY_RATES, SUMMARY_TIMES, TIMES, TTFT_PARTS
from tokenrig.loadtest.model_names import measured_model
from tokenrig.loadtest.result import STATISTICS, Distribution, Level, Result

_WIDTH = 80
_COUNT_AND_RATE_TITLES = ("OK", "Failed", *(metric.short_label for metric in SUMMARY_RATES))
_TIME_TITLES = tuple(f"{metric.label} {metric.unit}" for metric in SUMMARY_TIMES)
_LIMITED = "*"
_ENDINGS = {
    "queued": "Waiting in the console's queue",
    "running": "Still running",
    "stopped": "Stopped early",
    "interrupted": "Interrupted",
}

_STATISTIC_TITLES = tuple(name.replace("999", "99.9") for name in STATISTICS)


def render(result: Result) -> str:
    settings = result.settings
    title = f"{result.name}: " if result.name else ""
    lines = ["", *_wrap(f"{title}{measured_model(result) or 'A model'} at {settings.url}")]
    lines.append(f"Run {result.id}")
    if any(level.requests.total for level in result.levels):
        lines += ["", *_table(_in_reading_order(result)), ""]
    for note in (*_notes(result), *_slo_lines(result)):
        lines += _wrap(note)
    for warning in result.warnings:
        lines += _wrap(f"Warning: {warning}")
    if result.search:
        lines += _search(result.search, result.levels)
    return "\n".join(lines)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if 0 < value < 0.01:
        return "<0.01"
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _in_reading_order(result: Result) -> list[Level]:
    if result.search is None:
        return result.levels
    return sorted(result.levels, key=lambda level: level.concurrency or level.rate or 0)


def _search(capacity: Capacity, levels: Sequence[Level]) -> Iterator[str]:
    if levels:
        yield from ("", "The search, in order:")
    rows = [
        (level.label, summary_text.verdict(capacity.probe(i))) for i, level in enumerate(levels)
    ]
    for line in columns(rows, "><"):
        yield from _wrap(f"  {line}")
    yield from ("", f"Capacity: {summary_text.headline(capacity)}", *_wrap(capacity.summary))


def _table(levels: Sequence[Level]) -> list[str]:
    """A row for each level. A time has two columns, which share a title in a line above."""
    single = ["Users" if levels[0].concurrency else "Rate", *_COUNT_AND_RATE_TITLES]
    rows = [[*single, *["p50", "p95"] * len(_TIME_TITLES)], *map(_row, levels)]
    widths = column_widths(rows)
    pairs = range(len(single), len(widths), 2)
    for title, first in zip(_TIME_TITLES, pairs, strict=True):
        widths[first] = max(widths[first], len(title) - widths[first + 1] - 1)
    # The columns move closer together when the table would be wider than the screen.
    gap = min(3, max(1, (_WIDTH - sum(widths)) // (len(widths) - 1)))
    spans = [*widths[: len(single)], *(widths[i] + gap + widths[i + 1] for i in pairs)]
    titles = aligned([*[""] * len(single), *_TIME_TITLES], spans, ">" * len(spans), gap)
    return [titles, *(aligned(row, widths, ">" * len(widths), gap) for row in rows)]


def _row(level: Level) -> list[str]:
    load = level.concurrency or (f"{level.rate:g}" if level.rate else "trace")
    return [
        f"{_LIMITED if level.client.limited else ''}{load}",
        str(level.requests.ok),
        str(level.requests.failed),
        *(number(metric.of(level)) for metric in SUMMARY_RATES),
        *(cell for metric in SUMMARY_TIMES for cell in _p50_and_p95(metric.of(level))),
    ]


def _p50_and_p95(times: Distribution | None) -> tuple[str, str]:
    return (number(times.p50), number(times.p95)) if times else ("-", "-")


def _notes(result: Result) -> Iterator[str]:
    levels = result.levels
    if any(level.client.limited for level in levels):
        yield f"{_LIMITED} THE TESTER ITSELF WAS A LIMIT at this level. See the warning below."
    if ok := sum(level.requests.ok for level in levels):
        yield "TTFT: time to the first token. TPOT: time per token after it."
        sums = {
            "in": [level.input_tokens for level in levels],
            "cached": [level.cached_tokens for level in levels],
            "out": [level.output_tokens for level in levels],
        }
        known = {name: [n for n in counts if n is not None] for name, counts in sums.items()}
        means = [f"{sum(counts) / ok:.0f} {name}" for name, counts in known.items() if any(counts)]
        if means:
            yield f"Tokens per request: {', '.join(means)}. Tok/s counts those out."
    search = result.search
    for level in (each for i, each in enumerate(levels) if not search or i == search.level):
        parts = {part.short_label.removeprefix("the "): part.of(level) for part in TTFT_PARTS}
        if level.ttft_rest_ms:
            split = " + ".join(f"{number(ms.mean)} {name}" for name, ms in parts.items() if ms)
            yield f"Mean TTFT at {level.label}, in ms: {split}."
    if ending := _ENDINGS.get(result.status):
        cancelled = sum(lv.requests.cancelled + lv.warmup_requests.cancelled for lv in levels)
        yield f"{ending}. Requests cancelled: {cancelled}." if cancelled else f"{ending}."


def _slo_lines(result: Result) -> Iterator[str]:
    if result.search:
        return
    for level in result.levels:
        if not level.slos:
            continue
        missed = [
            f"{verdict.slo} (was {_observed(verdict.slo, verdict.value)})"
            for verdict in level.slos
            if not verdict.met
        ]
        outcome = f"MISSED {', '.join(missed)}" if missed else "met"
        yield f"SLOs at {level.label}: {outcome}. Goodput: {number(level.goodput_per_s)} req/s."
    if result.settings.slo and result.levels and result.has_ended and result.slo_met is None:
        missing = ", ".join(result.unmeasured_loads())
        why = f"nothing was measured at {missing}" if missing else "it did not go as asked"
        yield f"SLOs of the run: NOT SHOWN TO BE MET, since {why}."


def _observed(slo: str, value: float | None) -> str:
    return "undefined" if value is None else number(value) + ("%" if slo.endswith("%") else "ms")


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def render_details(result: Result) -> str:
    return "\n".join(line for level in result.levels for line in _level(level))


def _level(level: Level) -> Iterator[str]:
    rows = [[f"At {level.label}", *_STATISTIC_TITLES]]
    for title, distributions in _groups(level):
        shown = [[f"  {name}", *map(number, astuple(d))] for name, d in distributions.items() if d]
        if shown:
            rows += [[title, *[""] * len(_STATISTIC_TITLES)], *shown]
    if len(rows) == 1:
        return
    yield ""
    yield from columns(rows, "<" + ">" * len(_STATISTIC_TITLES))
    yield from _client_lines(level)


def _groups(level: Level) -> Iterator[tuple[str, dict[str, Distribution | None]]]:
    times = {"  " * metric.part_of_ttft + metric.short_label: metric.of(level) for metric in TIMES}
    yield "Times, ms", {**times, "tester's lag": level.client.lag_ms}
    groups = {"request": level.per_request, "second": level.per_second, "minute": level.per_minute}
    for unit, group in groups.items():
        distributions = asdict(group) if group else {}
        titles = (name.replace("_per_s", "/s").replace("_", " ") for name in distributions)
        yield f"Per {unit}", dict(zip(titles, distributions.values(), strict=True))


def _client_lines(level: Level) -> Iterator[str]:
    client = level.client
    yield f"In flight: {number(client.mean_in_flight)} on average, {client.peak_in_flight} at most."
    if client.sent_per_s is not None:
        yield f"Sent {number(client.sent_per_s)}/s of {number(client.scheduled_per_s)}/s scheduled."
    if client.cpu_share is not None:
        yield f"The busiest sender used {client.cpu_share:.0%} of a core."
    if client.merged_share:
        yield f"{client.merged_share:.1%} of the chunks came in one read with another."
