"""Describes an unfinished run's queue position or progress, in numbers and in words."""

import msgspec

from tokenrig.console.queue.visible_runs import QueuePosition, RunEntry, VisibleRuns
from tokenrig.loadtest.report.page.formatting import format_duration
from tokenrig.loadtest.result import Result, Status
from tokenrig.loadtest.runner.progress_file import ProgressFile


class RunState(msgspec.Struct, frozen=True):
    status: Status
    levels_ended: int
    place: QueuePosition | None
    # None unless the run is running on this machine.
    progress: ProgressFile | None
    # The finished fraction of the current level or warm-up, if its length is known.
    share: float | None
    heading: str
    remark: str


def run_state(visible_runs: VisibleRuns, entry: RunEntry) -> RunState:
    result = entry.result
    place, progress = visible_runs.place(entry), visible_runs.progress(result)
    share, heading, remark = None, result.status.capitalize(), ""
    if place:
        heading = "Next in the queue" if place.number == 1 else f"Number {place.number} in line"
        remark = place.reason
    elif progress:
        heading, (share, remark) = _heading(result, progress), _extent(progress)
    return RunState(result.status, len(result.levels), place, progress, share, heading, remark)


def _heading(result: Result, progress: ProgressFile) -> str:
    levels = len(result.settings.loads())
    which = f", level {min(progress.level + 1, levels)} of {levels}" if levels > 1 else ""
    if result.search:
        which = f", level {progress.level + 1} of the search"
    why = " for the endpoint's rate limit" if result.search else ", as the endpoint asked"
    return {
        "preparing": "Getting ready",
        "waiting": f"Waiting {format_duration(progress.duration_s)}{why}",
        "warmup": f"Warming up at {progress.label}{which}",
        "measuring": f"Measuring at {progress.label}{which}",
        "storing": f"Working out the figures at {progress.label}{which}",
    }[progress.stage]


def _extent(progress: ProgressFile) -> tuple[float | None, str]:
    if progress.stage not in ("warmup", "measuring"):
        return None, ""
    shares, parts = [], []
    if progress.requests:
        ended = max(0, progress.started - progress.in_flight)
        shares.append(ended / progress.requests)
        parts.append(f"{ended:,} of {progress.requests:,} requests")
    parts.append(format_duration(int(progress.elapsed_s)))
    if progress.duration_s:
        shares.append(progress.elapsed_s / progress.duration_s)
        parts[-1] += f" of {format_duration(progress.duration_s)}"
    return min(1, max(shares)) if shares else None, " · ".join(parts)
