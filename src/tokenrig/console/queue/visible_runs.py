"""The runs that a person may see, and how those that have not ended stand."""

from typing import NamedTuple

import msgspec

from tokenrig.console.context import Person, Site
from tokenrig.core.errors import NotFound
from tokenrig.loadtest.metrics.result_builder import warned
from tokenrig.loadtest.recording.recovery import recover
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.runner.progress_file import ProgressFile
from tokenrig.loadtest.stored_result import read_result
from tokenrig.store.jobs import Among, Job, JobStore
from tokenrig.store.runs import RUNNING, RunStore, StoredRun


class Entry(NamedTuple):
    result: Result
    # None for a run from the command line, which only admins see.
    job: Job | None


class Place(msgspec.Struct, frozen=True):
    # 1 is next.
    number: int
    # Why it waits, as a sentence that names nobody's run.
    reason: str


class VisibleRuns:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._jobs, self._runs = JobStore(site.database), RunStore(site.database)

    def visible(self, person: Person, run_id: str) -> Entry:
        found = self._jobs.find(Among(run_id=run_id)) if run_id.isprintable() else []
        for run, job in found:
            if person.may_see(job.owner_id if job else None):
                return self._entry(run, job)
        raise NotFound("There is no such run. It may have been deleted.")

    def listing(
        self,
        person: Person,
        *,
        test_id: str | None = None,
        status: str | None = None,
        search: str | None = None,
        offset: int = 0,
        limit: int | None = 50,
    ) -> tuple[list[Entry], int]:
        """Newest first; and how many there are on all pages."""
        owner_id = None if person.admin else person.id or ""
        among = Among(owner_id=owner_id, test_id=test_id, status=status, search=search)
        found = self._jobs.find(among, offset, limit)
        return [self._entry(run, job) for run, job in found], self._jobs.count(among)

    def place(self, entry: Entry) -> Place | None:
        """None unless it is queued."""
        if entry.job is None or entry.result.status != "queued":
            return None
        ahead = self._jobs.ahead_of(entry.job)
        running = self._jobs.find(Among(status=RUNNING))
        if ahead:
            reason = f"{ahead} queued {'run is' if ahead == 1 else 'runs are'} ahead of it."
        elif len(running) < self._site.setup.settings.parallel_runs:
            reason = "It starts as soon as the server is ready."
        elif any(job is None for _, job in running):
            reason = "It waits for a run from the command line, which it would disturb."
        else:
            reason = "It waits for another run to end, which it would disturb."
        return Place(ahead + 1, reason)

    def progress(self, result: Result) -> ProgressFile | None:
        """None unless it is running, and on this machine."""
        return ProgressFile.read(self._site.home, result.id) if result.status == RUNNING else None

    def _entry(self, run: StoredRun, job: Job | None) -> Entry:
        if run.status == RUNNING:
            result = recover(self._site.home, self._runs, run)
        else:
            result = read_result(run)
        undelivered = job.undelivered if job else None
        return Entry(warned(result, *(undelivered or "").splitlines()), job)
