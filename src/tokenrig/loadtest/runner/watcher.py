"""The callbacks through which a run reports its progress."""

from typing import NamedTuple

from tokenrig.loadtest.recording.recorder import StageTotals
from tokenrig.loadtest.result import Level


class Stage(NamedTuple):
    """A level, or its warm-up."""

    label: str
    warmup: bool
    # How long it is, where that is known.
    requests: int | None
    duration_s: float | None


class Progress(NamedTuple):
    elapsed_s: float
    started: int
    in_flight: int
    # This counts stored requests, so it may lag.
    tally: StageTotals


class Watcher:
    """The base class, which ignores every event."""

    # Whether `echo` should be called with one user's replies as they stream.
    echoes = False

    def run_began(self, run_id: str) -> None:
        pass

    def waiting(self, seconds: float) -> None:
        """Called before a stage that must wait for a `Retry-After` or for a quota to refill."""

    def stage_began(self, stage: Stage) -> None:
        pass

    def progress(self, progress: Progress) -> None:
        pass

    def echo(self, data: bytes, *, last: bool) -> None:
        pass

    def stage_ended(self) -> None:
        pass

    def level_ended(self, level: Level) -> None:
        pass

    def level_judged(self, verdict: str) -> None:
        """Called in a capacity search, after `level_ended`."""
