"""Reports and displays the progress of downloading, converting and otherwise preparing a model."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from tokenrig.config.values import shown_size
from tokenrig.models.cache import Waiting

Stage = Literal["checking", "downloading", "converting", "compiling", "packing"]


class Progress(msgspec.Struct, frozen=True):
    stage: Stage = "checking"
    # Bytes of the weights, or their parameters as they are converted.
    done: int = 0
    total: int | None = None
    # Whether another process is at this stage of the same model, and we wait for its result.
    waiting: bool = False

    def title(self, name: str) -> str:
        if self.waiting:
            return f"Waiting for another process that is {self.stage} {name}"
        if self.stage == "compiling":
            return "Compiling the kernels for this CPU, once"
        size = f" ({shown_size(self.total)})" if self.stage == "downloading" and self.total else ""
        return f"{self.stage.capitalize()} {name}{size}"


# A progress callback. If it is None, progress is shown on standard error.
Report = Callable[[Progress], None] | None


def say_waiting(report: Report, stage: Stage) -> Waiting | None:
    if report is None:
        return None

    @contextlib.contextmanager
    def waiting() -> Iterator[None]:
        report(Progress(stage, waiting=True))
        yield
        report(Progress())

    return waiting


def by_quarters(say: Callable[[str], None], name: str) -> Callable[[Progress], None]:
    """Returns a callback that writes one line for each quarter of a stage, for a log or a pipe."""
    seen: set[tuple[str, bool, int]] = set()

    def report(progress: Progress) -> None:
        share = progress.done / progress.total if progress.total else 0
        step = (progress.stage, progress.waiting, int(4 * share))
        if progress != Progress() and step not in seen:
            seen.add(step)
            say(progress.title(name) + (f": {share:.0%}" if progress.total else ""))

    return report


def on_standard_error(name: str) -> Callable[[Progress], None]:
    return by_quarters(lambda line: print(line, file=sys.stderr, flush=True), name)


@contextlib.contextmanager
def display(name: str) -> Iterator[Callable[[Progress], None]]:
    """On standard error: a bar if that is a terminal, and otherwise a line for each quarter."""
    if not sys.stderr.isatty():
        yield on_standard_error(name)
        return
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn
    from rich.progress import Progress as Bar

    parts = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Bar(*parts, console=Console(stderr=True), transient=True) as bar:
        row = bar.add_task("", total=None)
        yield lambda now: bar.update(
            row, description=now.title(name), completed=now.done, total=now.total, refresh=True
        )
