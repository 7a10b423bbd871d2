"""A run as it goes, redrawn in place on a terminal."""

import contextlib
from collections import deque

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tokenrig.cli.render.progress import Lines, median
from tokenrig.cli.render.result import number
from tokenrig.loadtest.runner.watcher import Progress, Stage

# Drawing takes a core from the senders for a moment.
_EVERY_S = 0.45
_RATE_WINDOW_DRAWS = 20
_BAR_WIDTH = 40


class LiveDisplay(Lines):
    def __init__(self) -> None:
        self._live: Live | None = None

    def stage_began(self, stage: Stage) -> None:
        super().stage_began(stage)
        self._stage = stage
        self._next_s = 0
        # Times, with the output tokens stored by then.
        self._earlier = deque([(0.0, 0)], _RATE_WINDOW_DRAWS)
        self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)

    def progress(self, progress: Progress) -> None:
        if self._live is None or progress.elapsed_s < self._next_s:
            return
        self._next_s = progress.elapsed_s + _EVERY_S
        # The run must go on even if the terminal has been closed.
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(Group(self._bar(progress), self._metrics(progress)), refresh=True)

    def stage_ended(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            with contextlib.suppress(OSError):
                live.stop()

    def _bar(self, progress: Progress) -> Table:
        stage, elapsed_s = self._stage, progress.elapsed_s
        done: float = progress.started - progress.in_flight
        said = f"{done} of {stage.requests} requests" if stage.requests else f"{done} requests"
        if stage.duration_s:
            done, said = elapsed_s, f"of {stage.duration_s:g} s"
        bar = ProgressBar(stage.duration_s or stage.requests, done, width=_BAR_WIDTH)
        row = Table.grid(padding=(0, 1))
        row.add_row(" ", bar, Text(f"{elapsed_s:.0f} s{' ' if stage.duration_s else ', '}{said}"))
        return row

    def _metrics(self, progress: Progress) -> Table:
        tally, (then_s, tokens_then) = progress.tally, self._earlier[0]
        self._earlier.append((progress.elapsed_s, tally.output_tokens))
        rate = (tally.output_tokens - tokens_then) / max(progress.elapsed_s - then_s, 1e-3)
        failed = f"{tally.failed} ({tally.last_failure})" if tally.failed else "0"
        cells = {
            "In flight": Text(str(progress.in_flight)),
            "OK": Text(str(tally.ok)),
            "Failed": Text(failed, "red" if tally.failed else ""),
            "Tok/s": Text(number(rate if tally.output_tokens else None)),
            "Recent TTFT": Text(median(tally.recent_ttft_ms)),
            "Recent latency": Text(median(tally.recent_latency_ms)),
        }
        table = Table(*cells, box=None, padding=(0, 0, 0, 2), header_style="dim")
        table.add_row(*cells.values())
        return table
