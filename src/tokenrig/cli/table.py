"""A result as plain text, the same on a terminal as in a log."""

import textwrap
from collections.abc import Sequence

from tokenrig.cli.terminal import printable
from tokenrig.loadtest.result import Distribution, Level, Result

_WIDTH = 80
_SINGLE = ("Users", "OK", "Failed", "Req/s", "Tok/s")
_PAIRED = ("TTFT ms", "TPOT ms", "Latency ms")
_LIMITED = "*"


def render(result: Result) -> str:
    settings = result.settings
    title = f"{result.name}: " if result.name else ""
    lines = ["", *_wrap(f"{title}{settings.model} at {settings.url}")]
    if any(level.requests.total for level in result.levels):
        lines += ["", *_table(result.levels), ""]
    for note in _notes(result):
        lines += _wrap(note)
    for warning in result.warnings:
        lines += _wrap(f"Warning: {warning}")
    return "\n".join(lines)


def _table(levels: Sequence[Level]) -> list[str]:
    rows = [[*_SINGLE, *["p50", "p95"] * len(_PAIRED)], *map(_row, levels)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pairs = range(len(_SINGLE), len(widths), 2)
    for title, first in zip(_PAIRED, pairs, strict=True):
        widths[first] = max(widths[first], len(title) - widths[first + 1] - 1)
    gap = " " * min(3, max(1, (_WIDTH - sum(widths)) // (len(widths) - 1)))
    titles = [" " * width for width in widths[: len(_SINGLE)]]
    for title, first in zip(_PAIRED, pairs, strict=True):
        titles.append(title.rjust(widths[first] + len(gap) + widths[first + 1]))
    return [gap.join(titles), *(gap.join(map(str.rjust, row, widths)) for row in rows)]


def _row(level: Level) -> list[str]:
    return [
        f"{_LIMITED if level.client.limited else ''}{level.concurrency}",
        str(level.requests.ok),
        str(level.requests.failed),
        _number(level.requests_per_s),
        _number(level.output_tokens_per_s),
        *_middle_and_tail(level.ttft_ms),
        *_middle_and_tail(level.tpot_ms),
        *_middle_and_tail(level.latency_ms),
    ]


def _middle_and_tail(times: Distribution | None) -> tuple[str, str]:
    return (_number(times.p50), _number(times.p95)) if times else ("-", "-")


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    if 0 < value < 0.01:
        return "<0.01"
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _notes(result: Result) -> list[str]:
    levels, notes = result.levels, []
    ok = sum(level.requests.ok for level in levels)
    if ok:
        notes.append("TTFT: time to the first token. TPOT: time per token after it.")
        sums = {
            "in": [level.input_tokens for level in levels],
            "cached": [level.cached_tokens for level in levels],
            "out": [level.output_tokens for level in levels],
        }
        known = {name: [n for n in counts if n is not None] for name, counts in sums.items()}
        means = [f"{sum(counts) / ok:.0f} {name}" for name, counts in known.items() if any(counts)]
        if means:
            notes.append(f"Tokens per request: {', '.join(means)}. Tok/s counts those out.")
    if any(level.client.limited for level in levels):
        notes.append(f"{_LIMITED} The tester itself was a limit at this level.")
    if result.status == "stopped":
        cancelled = sum(lv.requests.cancelled + lv.warmup_requests.cancelled for lv in levels)
        notes.append(f"Stopped early. Requests cancelled: {cancelled}.")
    return notes


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
