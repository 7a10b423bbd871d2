"""Starts queued runs, recovers those whose process has died, and finishes deleting runs."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenrig.console.context import ConsoleContext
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
from tokenrig.store.database import StoreUnavailable
from tokenrig.store.jobs import Job, JobStore, RunFilter
from tokenrig.store.runs import REMOVED, RUNNING, RunStore

log = logging.getLogger("tokenrig")

# Polling finds changes made by other processes. Our own changes wake the dispatcher at once.
_POLL_S = 1
_NO_OWNER = "The run did not start: the user who queued it has been disabled or removed."


class _Claim(NamedTuple):
    job: Job
    folder: RunFolder
    # The run's document as this claim wrote it.
    started: str


class Dispatcher:
    def __init__(self, context: ConsoleContext) -> None:
        self._context = context
        self._jobs, self._runs = JobStore(context.database), RunStore(context.database)
        # A restarted console gets the same name, and so takes over its predecessor's notifications.
        self._name = f"{socket.gethostname()} {context.setup.url}"
        self.webhooks = WebhookStore(context)
        self.notifier = Notifier(context, self.webhooks, self._name)
        self._run_processes: dict[asyncio.Task[None], RunProcess] = {}
        # A claim that may or may not have been committed, because the database became unreachable.
        self._in_doubt: _Claim | None = None
        self._woken = asyncio.Event()
        self._server_is_ready = self._closing = False
        self._last_errors: dict[str, str] = {}

    def wake(self) -> None:
        self._woken.set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        dispatching = asyncio.create_task(self._dispatch())
        cleaning = asyncio.create_task(self._clean_up())
        try:
            yield
        finally:
            self._closing = True
            self.wake()
            cleaning.cancel()
            for run_process in self._run_processes.values():
                run_process.interrupt()
            await dispatching
            await asyncio.gather(*self._run_processes)
            await self._log_failures("notify webhooks", self.notifier.close)

    async def _dispatch(self) -> None:
        while not self._closing:
            self._woken.clear()
            await self._log_failures("start a run", self._start_next)
            await self._log_failures("notify webhooks", self.notifier.catch_up)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _POLL_S)

    async def _clean_up(self) -> None:
        while True:
            await self._log_failures("tidy up runs", lambda: asyncio.to_thread(self._clean_up_once))
            await asyncio.sleep(_POLL_S)

    def _clean_up_once(self) -> None:
        for run in self._runs.with_status(RUNNING):
            recover(self._context.home, self._runs, run)
        for run in self._runs.with_status(REMOVED)[:1]:
            remove(self._context.home, self._runs, run.id, patience_s=2)

    async def _start_next(self) -> None:
        if self._in_doubt:
            claim = await asyncio.to_thread(self._confirmed, self._in_doubt)
        else:
            upcoming = await asyncio.to_thread(self._upcoming)
            if upcoming is None or not await self._is_ready() or self._closing:
                return
            claim = await asyncio.to_thread(self._claim, *upcoming)
        if claim:
            run_process = RunProcess(self._context, claim.job, claim.folder)
            task = asyncio.create_task(self._log_failures("end a run", run_process.supervise))
            self._run_processes[task] = run_process
            task.add_done_callback(self._run_processes.pop)
            task.add_done_callback(lambda _: self.wake())
            if self._closing:
                run_process.interrupt()
            self.wake()

    def _upcoming(self) -> tuple[Result, Job] | None:
        """Returns the next run if there is room to start it, and fails runs whose owner is gone.

        While the queue only waits, this writes nothing, so it can't delay a live run's writes.
        """
        while found := self._jobs.next_queued():
            result, job = Result.from_json(found[0].document), found[1]
            if job.owner_id is None or job.owner_disabled is False:
                running = self._jobs.count(RunFilter(status=RUNNING))
                return (
                    (result, job) if running < self._context.setup.settings.parallel_runs else None
                )
            failed = unstarted(result, "failed", _NO_OWNER)
            self._runs.end_queued(failed.id, failed.status, failed.to_json())
        return None

    def _claim(self, result: Result, job: Job) -> _Claim | None:
        """Marks a run as running, unless another console was first.

        Its folder is locked before the commit, or other processes would take the run for dead.
        """
        started = replace(result, status="running", started_at=now()).to_json()
        claim = None

        def take_folder() -> None:
            nonlocal claim
            claim = _Claim(job, RunFolder.create(self._context.home, job.run_id), started)

        try:
            most = self._context.setup.settings.parallel_runs
            self._jobs.claim(job.run_id, started, self._name, most, take_folder)
        except StoreUnavailable:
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
        """Runs wait for the server's models to load, since loading would fail or distort them."""
        if not self._server_is_ready:
            with contextlib.suppress(TokenrigError, TimeoutError):
                health = ServerClient(self._context.setup).call("GET", "/health", dict[str, Any])
                await asyncio.wait_for(health, 2)
                self._server_is_ready = True
        return self._server_is_ready

    async def _log_failures(self, doing: str, step: Callable[[], Awaitable[None]]) -> None:
        """Runs `step` and logs its error, unless the previous attempt had the same one."""
        try:
            await step()
        except Exception as error:
            if self._last_errors.get(doing) != str(error):
                ours = isinstance(error, TokenrigError)
                log.error("The console could not %s. %s", doing, error, exc_info=not ours)
            self._last_errors[doing] = str(error)
        else:
            self._last_errors.pop(doing, None)


def _give_up(folder: RunFolder) -> None:
    """Deletes the folder of a failed claim.

    If it stayed and another console ran the job, its free lock would make that run look dead.
    """
    with contextlib.closing(folder):
        folder.delete()
