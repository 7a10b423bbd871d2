"""Finds the runs that a user may see, with their queue position or progress."""

from typing import NamedTuple

import msgspec

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.core.errors import NotFound
from tokenrig.loadtest.metrics.result_builder import with_warnings
from tokenrig.loadtest.recording.recovery import recover
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.runner.progress_file import ProgressFile
from tokenrig.loadtest.stored_result import read_result
from tokenrig.store.jobs import Job, JobStore, RunFilter
from tokenrig.store.runs import RUNNING, RunStore, StoredRun


class RunEntry(NamedTuple):
    result: Result
    # None for a run from the command line, which only admins see.
    job: Job | None


class QueuePosition(msgspec.Struct, frozen=True):
    # 1 is next.
    number: int
    # Why the run waits. It names no other run, since that may be another user's.
    reason: str


class VisibleRuns:
    def __init__(self, context: ConsoleContext) -> None:
        self._context = context
        self._jobs, self._runs = JobStore(context.database), RunStore(context.database)

    def visible(self, principal: Principal, run_id: str) -> RunEntry:
        found = self._jobs.find(RunFilter(run_id=run_id)) if run_id.isprintable() else []
        for run, job in found:
            if principal.may_see(job.owner_id if job else None):
                return self._entry(run, job)
        raise NotFound("There is no such run. It may have been deleted.")

    def listing(
        self,
        principal: Principal,
        *,
        test_id: str | None = None,
        status: str | None = None,
        search: str | None = None,
        offset: int = 0,
        limit: int | None = 50,
    ) -> tuple[list[RunEntry], int]:
        """Returns one page of runs, newest first, and the total on all pages."""
        owner_id = None if principal.admin else principal.id or ""
        run_filter = RunFilter(owner_id=owner_id, test_id=test_id, status=status, search=search)
        found = self._jobs.find(run_filter, offset, limit)
        return [self._entry(run, job) for run, job in found], self._jobs.count(run_filter)

    def place(self, entry: RunEntry) -> QueuePosition | None:
        """Returns None unless the run is queued."""
        if entry.job is None or entry.result.status != "queued":
            return None
        ahead = self._jobs.ahead_of(entry.job)
        running = self._jobs.find(RunFilter(status=RUNNING))
        if ahead:
            reason = f"{ahead} queued {'run is' if ahead == 1 else 'runs are'} ahead of it."
        elif len(running) < self._context.setup.settings.parallel_runs:
            reason = "It starts as soon as the server is ready."
        elif any(job is None for _, job in running):
            reason = "It waits for a run from the command line, which it would disturb."
        else:
            reason = "It waits for another run to end, which it would disturb."
        return QueuePosition(ahead + 1, reason)

    def progress(self, result: Result) -> ProgressFile | None:
        """Returns None unless the run is running on this machine."""
        return (
            ProgressFile.read(self._context.home, result.id) if result.status == RUNNING else None
        )

    def _entry(self, run: StoredRun, job: Job | None) -> RunEntry:
        if run.status == RUNNING:
            result = recover(self._context.home, self._runs, run)
        else:
            result = read_result(run)
        undelivered = job.undelivered if job else None
        return RunEntry(with_warnings(result, *(undelivered or "").splitlines()), job)
