"""Every statistic of a result, a table for each level."""

from collections.abc import Iterator

from msgspec.structs import asdict, astuple

from tokenrig.cli.render.result import number
from tokenrig.loadtest.result import Distribution, Level, Result

_COLUMNS = ("mean", "min", "p50", "p90", "p95", "p99", "p99.9", "max")
_TIMES = {
    "ttft_ms": "TTFT",
    "queue_ms": "  queue",
    "prefill_ms": "  prefill",
    "ttft_rest_ms": "  the rest",
    "first_answer_ms": "first answer",
    "chunk_gap_ms": "chunk gap",
    "tpot_ms": "TPOT",
    "latency_ms": "latency",
    "start_delay_ms": "start delay",
    "connect_ms": "connect",
}


def render_details(result: Result) -> str:
    return "\n".join(line for level in result.levels for line in _level(level))


def _level(level: Level) -> Iterator[str]:
    rows = [[f"At {level.label}", *_COLUMNS]]
    for title, figures in _groups(level):
        shown = [[f"  {name}", *map(number, astuple(d))] for name, d in figures.items() if d]
        if shown:
            rows += [[title, *[""] * len(_COLUMNS)], *shown]
    if len(rows) == 1:
        return
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    yield ""
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
    yield from _tester(level)


def _groups(level: Level) -> Iterator[tuple[str, dict[str, Distribution | None]]]:
    times = {title: getattr(level, name) for name, title in _TIMES.items()}
    yield "Times, ms", {**times, "tester's lag": level.client.lag_ms}
    groups = {"request": level.per_request, "second": level.per_second, "minute": level.per_minute}
    for unit, group in groups.items():
        figures = asdict(group) if group else {}
        titles = (name.replace("_per_s", "/s").replace("_", " ") for name in figures)
        yield f"Per {unit}", dict(zip(titles, figures.values(), strict=True))


def _tester(level: Level) -> Iterator[str]:
    client = level.client
    yield f"In flight: {number(client.mean_in_flight)} on average, {client.peak_in_flight} at most."
    if client.sent_per_s is not None:
        yield f"Sent {number(client.sent_per_s)}/s of {number(client.scheduled_per_s)}/s scheduled."
    if client.cpu_share is not None:
        yield f"The busiest sender used {client.cpu_share:.0%} of a core."
    if client.merged_share:
        yield f"{client.merged_share:.1%} of the chunks came in one read with another."
