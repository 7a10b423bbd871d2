"""Writes a run's progress to a file in its folder, for other processes to show."""

import contextlib
import time
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenrig.loadtest.result import Level
from tokenrig.loadtest.run_folder import PROGRESS_NOTE, RunFolder
from tokenrig.loadtest.runner.watcher import Progress, Stage, Watcher

_EVERY_S = 0.4


class ProgressFile(msgspec.Struct, frozen=True, kw_only=True):
    # `waiting` is for a Retry-After or a quota, and `storing` follows each warm-up and level.
    stage: Literal["preparing", "waiting", "warmup", "measuring", "storing"] = "preparing"
    # The level's index, from 0, and its load in words, such as "8 users".
    level: int = 0
    label: str = ""
    # The stage's length, where it is known.
    requests: int | None = None
    duration_s: float | None = None
    # These describe the current stage. The last three count stored requests, so they may lag.
    elapsed_s: float = 0
    started: int = 0
    in_flight: int = 0
    ok: int = 0
    failed: int = 0
    output_tokens: int = 0

    @classmethod
    def read(cls, home: Path, run_id: str) -> "ProgressFile | None":
        """None if the run's folder is not on this machine, or is gone."""
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(RunFolder.peek(home, run_id, PROGRESS_NOTE) or "", type=cls)
        return cls() if RunFolder.exists(home, run_id) else None


class ProgressFileWriter(Watcher):
    """Writes the progress file, and forwards every event to another watcher."""

    def __init__(self, folder: RunFolder, watcher: Watcher) -> None:
        self._folder, self._watcher = folder, watcher
        self.echoes = watcher.echoes
        self._progress_file = ProgressFile()
        self._level = 0
        self._posted_at = 0.0

    def run_began(self, run_id: str) -> None:
        self._watcher.run_began(run_id)

    def waiting(self, seconds: float) -> None:
        self._post(ProgressFile(stage="waiting", level=self._level, duration_s=seconds))
        self._watcher.waiting(seconds)

    def stage_began(self, stage: Stage) -> None:
        progress_file = ProgressFile(
            stage="warmup" if stage.warmup else "measuring",
            level=self._level,
            label=stage.label,
            requests=stage.requests,
            duration_s=stage.duration_s,
        )
        self._post(progress_file)
        self._watcher.stage_began(stage)

    def progress(self, progress: Progress) -> None:
        self._progress_file = replace(
            self._progress_file,
            elapsed_s=round(progress.elapsed_s, 2),
            started=progress.started,
            in_flight=progress.in_flight,
            ok=progress.tally.ok,
            failed=progress.tally.failed,
            output_tokens=progress.tally.output_tokens,
        )
        if time.monotonic() - self._posted_at > _EVERY_S:
            self._post(self._progress_file)
        self._watcher.progress(progress)

    def echo(self, data: bytes, *, last: bool) -> None:
        self._watcher.echo(data, last=last)

    def stage_ended(self) -> None:
        self._post(replace(self._progress_file, stage="storing", in_flight=0))
        self._watcher.stage_ended()

    def level_ended(self, level: Level) -> None:
        self._level += 1
        self._watcher.level_ended(level)

    def level_judged(self, verdict: str) -> None:
        self._watcher.level_judged(verdict)

    def _post(self, progress_file: ProgressFile) -> None:
        self._progress_file, self._posted_at = progress_file, time.monotonic()
        self._folder.leave_note(PROGRESS_NOTE, msgspec.json.encode(progress_file).decode())
