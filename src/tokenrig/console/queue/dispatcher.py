"""Takes runs from the queue, and tidies up after those whose process has died."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenrig.console.context import Site
from tokenrig.console.queue.notifier import Notifier
from tokenrig.console.queue.run_process import RunProcess
from tokenrig.console.server_client import ServerClient
from tokenrig.console.webhooks.webhook_store import WebhookStore
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.history import remove, unstarted
from tokenrig.loadtest.recording.recovery import recover
from tokenrig.loadtest.recording.result_writer import now
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.run_folder import RunFolder
from tokenrig.store.database import StoreAway
from tokenrig.store.jobs import Among, Job, JobStore
from tokenrig.store.runs import REMOVED, RUNNING, RunStore

log = logging.getLogger("tokenrig")

# For what other processes do. This console's own changes wake it at once.
_LOOK_S = 1
_NO_OWNER = "The run did not start: the user who queued it has been disabled or removed."


class _Claim(NamedTuple):
    job: Job
    folder: RunFolder
    # The run's document as this claim wrote it.
    started: str


class Dispatcher:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._jobs, self._runs = JobStore(site.database), RunStore(site.database)
        # A console that takes the place of one that died goes by the same name.
        self._name = f"{socket.gethostname()} {site.setup.url}"
        self.webhooks = WebhookStore(site)
        self.notifier = Notifier(site, self.webhooks, self._name)
        self._executions: dict[asyncio.Task[None], RunProcess] = {}
        # The database went away during its commit.
        self._in_doubt: _Claim | None = None
        self._woken = asyncio.Event()
        self._server_is_ready = self._closing = False
        self._complaints: dict[str, str] = {}

    def wake(self) -> None:
        self._woken.set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        dispatching = asyncio.create_task(self._dispatch())
        tidying = asyncio.create_task(self._tidy())
        try:
            yield
        finally:
            self._closing = True
            self.wake()
            tidying.cancel()
            for execution in self._executions.values():
                execution.interrupt()
            await dispatching
            await asyncio.gather(*self._executions)
            await self._survive("notify webhooks", self.notifier.close)

    async def _dispatch(self) -> None:
        while not self._closing:
            self._woken.clear()
            await self._survive("start a run", self._start_next)
            await self._survive("notify webhooks", self.notifier.catch_up)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _LOOK_S)

    async def _tidy(self) -> None:
        while True:
            await self._survive("tidy up runs", lambda: asyncio.to_thread(self._tidy_once))
            await asyncio.sleep(_LOOK_S)

    def _tidy_once(self) -> None:
        for run in self._runs.with_status(RUNNING):
            recover(self._site.home, self._runs, run)
        for run in self._runs.with_status(REMOVED)[:1]:
            remove(self._site.home, self._runs, run.id, patience_s=2)

    async def _start_next(self) -> None:
        if self._in_doubt:
            claim = await asyncio.to_thread(self._confirmed, self._in_doubt)
        else:
            upcoming = await asyncio.to_thread(self._upcoming)
            if upcoming is None or not await self._is_ready() or self._closing:
                return
            claim = await asyncio.to_thread(self._claim, *upcoming)
        if claim:
            execution = RunProcess(self._site, claim.job, claim.folder)
            task = asyncio.create_task(self._survive("end a run", execution.carry_out))
            self._executions[task] = execution
            task.add_done_callback(self._executions.pop)
            task.add_done_callback(lambda _: self.wake())
            if self._closing:
                execution.interrupt()
            self.wake()

    def _upcoming(self) -> tuple[Result, Job] | None:
        """It writes nothing while it can only wait, so that a live run has the database."""
        while found := self._jobs.next_in_line():
            result, job = Result.from_json(found[0].document), found[1]
            if job.owner_id is None or job.owner_disabled is False:
                running = self._jobs.count(Among(status=RUNNING))
                return (result, job) if running < self._site.setup.settings.parallel_runs else None
            failed = unstarted(result, "failed", _NO_OWNER)
            self._runs.end_queued(failed.id, failed.status, failed.to_json())
        return None

    def _claim(self, result: Result, job: Job) -> _Claim | None:
        """Others first see it running with its folder locked, so none takes it for dead."""
        started = replace(result, status="running", started_at=now()).to_json()
        claim = None

        def take_folder() -> None:
            nonlocal claim
            claim = _Claim(job, RunFolder.create(self._site.home, job.run_id), started)

        try:
            most = self._site.setup.settings.parallel_runs
            self._jobs.claim(job.run_id, started, self._name, most, take_folder)
        except StoreAway:
            self._in_doubt = claim
            raise
        except Exception:
            if claim:
                _give_up(claim.folder)
            raise
        return claim

    def _confirmed(self, claim: _Claim) -> _Claim | None:
        took_effect = self._jobs.was_claimed(claim.job.run_id, claim.started, self._name)
        self._in_doubt = None
        if took_effect:
            return claim
        _give_up(claim.folder)
        return None

    async def _is_ready(self) -> bool:
        """A model that is loading would fail a run against it, and disturb any other."""
        if not self._server_is_ready:
            with contextlib.suppress(TokenrigError, TimeoutError):
                health = ServerClient(self._site.setup).call("GET", "/health", dict[str, Any])
                await asyncio.wait_for(health, 2)
                self._server_is_ready = True
        return self._server_is_ready

    async def _survive(self, doing: str, step: Callable[[], Awaitable[None]]) -> None:
        """A fault is logged once, for as long as it lasts."""
        try:
            await step()
        except Exception as error:
            if self._complaints.get(doing) != str(error):
                ours = isinstance(error, TokenrigError)
                log.error("The console could not %s. %s", doing, error, exc_info=not ours)
            self._complaints[doing] = str(error)
        else:
            self._complaints.pop(doing, None)


def _give_up(folder: RunFolder) -> None:
    """If it stayed and another console ran the job, this one would take that run for dead."""
    with contextlib.closing(folder):
        folder.delete()
