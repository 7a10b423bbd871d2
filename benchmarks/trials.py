"""One tester's run against a paced server, and the tables that such runs make."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.paced import paced_server
from benchmarks.pinned import Cost, run_on
from benchmarks.tester_commands import OUTPUT_TOKENS, Claim, Load, Tester, environment


class Trial(NamedTuple):
    tester: str
    load: Load
    cost: Cost
    # The server's /stats.
    truth: dict[str, Any]
    # None if the run does not count.
    claim: Claim | None


class Rig(NamedTuple):
    server_command: Sequence[str]
    server_core: int
    tester_core: int
    limit_s: float

    def run(self, tester: Tester, load: Load) -> Trial:
        with (
            paced_server(self.server_command, self.server_core) as server,
            tempfile.TemporaryDirectory() as name,
        ):
            folder = Path(name)
            command = tester.command(server.url, server.get("/v1/models")["data"][0]["id"], load)
            variables = environment(tester, folder)
            cost = run_on(self.tester_core, command, folder, variables, self.limit_s)
            truth = server.get("/stats")
            done, chunks = truth["requests_completed"], truth["content_chunks"]
            note = f"{tester.name}, {load.streams} streams: {done} of {load.requests} requests"
            note += f" and {chunks} chunks in {cost.wall_s:.1f} s, exit code {cost.exit_code}"
            claim = None
            if (cost.exit_code, done, chunks) == (0, load.requests, load.requests * OUTPUT_TOKENS):
                claim = tester.claim(folder)
                note += f", TTFT {claim.ttft_p50:.1f} / {claim.ttft_p99:.1f} ms"
            else:
                for log in ("stdout", "stderr"):
                    note += "\n" + (folder / log).read_text(errors="replace")[-1500:]
            print(note, file=sys.stderr, flush=True)
        return Trial(tester.name, load, cost, truth, claim)


def accuracy_table(trials: Sequence[Trial]) -> str:
    """A row for each tester at each load: medians of the rounds that count."""
    rows = [
        "| Tester | Streams | Rounds that count | Reported TTFT p50 / p99, ms "
        "| Error p50 / p99, ms | Streams really open | Server late p99, ms "
        "| CPU s per million chunks | First request after, s | Peak memory, MiB "
        "| Limited | Recording lag, s |",
        "|---" + "|--:" * 11 + "|",
    ]
    for load, tester in dict.fromkeys((trial.load, trial.tester) for trial in trials):
        rounds = [trial for trial in trials if (trial.load, trial.tester) == (load, tester)]
        cells = [tester, f"{load.streams:,}", _count(rounds), *_figures(rounds)]
        rows.append(_row(cells + ["-"] * (12 - len(cells))))
    return "\n".join(rows)


def scaling_table(trials: Sequence[Trial]) -> str:
    """For two loads, the smaller first."""
    rows = [
        "| Requests | Rounds that count | Wall time, s | CPU time, s | Peak memory, MiB |",
        "|--:" * 5 + "|",
    ]
    medians = []
    for load in dict.fromkeys(trial.load for trial in trials):
        rounds = [trial for trial in trials if trial.load == load]
        costs = [(t.cost.wall_s, t.cost.cpu_s, t.cost.peak_mib) for t in rounds if t.claim]
        figures = [median(column) for column in zip(*costs, strict=True)]
        cells = [f"{figure:,.1f}" for figure in figures] or ["-"] * 3
        rows.append(_row([f"{load.requests:,}", _count(rounds), *cells]))
        medians.append(figures)
    if len(medians) == 2 and all(medians):
        ratios = [f"{large / small:.2f}" for small, large in zip(*medians, strict=True)]
        rows.append(_row(["Ratio", "", *ratios]))
    return "\n".join(rows)


def _figures(rounds: Sequence[Trial]) -> list[str]:
    good = [trial for trial in rounds if trial.claim]
    if not good:
        return []

    def cell(form: str, *figures: Callable[[Any], float]) -> str:
        return " / ".join(format(median(map(figure, good)), form) for figure in figures)

    cells = [
        cell(",.1f", lambda t: t.claim.ttft_p50, lambda t: t.claim.ttft_p99),
        cell(
            "+,.1f",
            lambda t: t.claim.ttft_p50 - t.truth["ttft_ms"]["p50"],
            lambda t: t.claim.ttft_p99 - t.truth["ttft_ms"]["p99"],
        ),
        cell(",.0f", lambda t: t.truth["peak_streams"]),
        cell(",.1f", lambda t: t.truth["late_ms"]["p99"]),
        cell(",.1f", lambda t: t.cost.cpu_s * 1e6 / t.truth["content_chunks"]),
        cell(".1f", lambda t: t.truth["first_request_monotonic_s"] - t.cost.started),
        cell(",.0f", lambda t: t.cost.peak_mib),
    ]
    claims = [trial.claim for trial in good if trial.claim]
    if all(claim.limited is not None for claim in claims):
        limited = sum(bool(claim.limited) for claim in claims)
        cells.append(f"in {limited} of {len(claims)}" if limited else "no")
        if all(claim.recording_lag_s is not None for claim in claims):
            cells.append(cell(".2f", lambda t: t.claim.recording_lag_s))
    return cells


def _count(rounds: Sequence[Trial]) -> str:
    failures = [
        f"{t.truth['requests_completed']:,} of {t.load.requests:,} requests"
        + (f", exit code {t.cost.exit_code}" if t.cost.exit_code else "")
        for t in rounds
        if not t.claim
    ]
    text = f"{len(rounds) - len(failures)} of {len(rounds)}"
    return f"{text} ({'; '.join(failures)})" if failures else text


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
