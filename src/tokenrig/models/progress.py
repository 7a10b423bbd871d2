"""How far the work of readying a model has come."""

import sys
from collections.abc import Callable
from typing import Literal

import msgspec

from tokenrig.config.values import shown_size


class Progress(msgspec.Struct, frozen=True):
    stage: Literal["checking", "downloading", "converting", "compiling", "packing"] = "checking"
    # Bytes of the weights, or their parameters as they are converted.
    done: int = 0
    total: int | None = None

    def title(self, name: str) -> str:
        if self.stage == "compiling":
            return "Compiling the kernels for this CPU, once"
        size = f" ({shown_size(self.total)})" if self.stage == "downloading" and self.total else ""
        return f"{self.stage.capitalize()} {name}{size}"


# Where there is none, progress is shown on standard error.
Report = Callable[[Progress], None] | None


def by_quarters(say: Callable[[str], None], name: str) -> Callable[[Progress], None]:
    """For a log or a pipe: says a line for each quarter of a stage."""
    seen: set[tuple[str, int]] = set()

    def report(progress: Progress) -> None:
        share = progress.done / progress.total if progress.total else 0
        if progress.stage != "checking" and (step := (progress.stage, int(4 * share))) not in seen:
            seen.add(step)
            say(progress.title(name) + (f": {share:.0%}" if progress.total else ""))

    return report


def on_standard_error(name: str) -> Callable[[Progress], None]:
    return by_quarters(lambda line: print(line, file=sys.stderr, flush=True), name)
