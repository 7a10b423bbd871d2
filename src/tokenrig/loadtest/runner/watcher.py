"""What a run tells whoever shows it as it goes."""

from typing import NamedTuple

from tokenrig.loadtest.recording.recorder import Tally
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
    # Of what has been stored, which may lag.
    tally: Tally


class Watcher:
    """This one shows nothing."""

    # Whether it wants one user's replies.
    echoes = False

    def run_began(self, run_id: str) -> None:
        pass

    def waiting(self, seconds: float) -> None:
        """For the end of a `Retry-After` or of a quota's minute, before a stage."""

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
        """In a search, after the level has ended."""
