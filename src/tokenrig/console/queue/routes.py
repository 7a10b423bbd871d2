"""The API calls that queue, stop and delete runs."""

import asyncio
import time

import msgspec

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.queue.dispatcher import Dispatcher
from tokenrig.console.queue.visible_runs import VisibleRuns
from tokenrig.console.route import Route
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.launch import plan_test, planned_settings
from tokenrig.console.saved_tests.test_store import SavedTestStore
from tokenrig.core.errors import Conflict
from tokenrig.loadtest.history import ask_to_stop, remove
from tokenrig.loadtest.recording.result_writer import now
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.runner.preparation import new_run_id
from tokenrig.store.jobs import JobStore
from tokenrig.store.runs import RunStore

MOST_QUEUED = 20
_STOP_PATIENCE_S = 5
_DELETE_PATIENCE_S = 20


class Deleted(msgspec.Struct, frozen=True):
    id: str
    deleted: bool = True


class QueueRoutes:
    def __init__(self, context: ConsoleContext, dispatcher: Dispatcher) -> None:
        self._context, self._dispatcher = context, dispatcher
        self._visible_runs, self._saved_tests = VisibleRuns(context), SavedTestStore(context)
        self._jobs, self._runs = JobStore(context.database), RunStore(context.database)

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/api/tests/{test_id}/runs", self.queue_run, "user"),
            Route("POST", "/api/runs/{run_id}/again", self.run_again, "user"),
            Route("POST", "/api/runs/{run_id}/stop", self.stop_run, "user"),
            Route("DELETE", "/api/runs/{run_id}", self.delete_run, "user"),
        ]

    async def queue_run(self, principal: Principal, test_id: str) -> Result:
        """Queue a run of a test as it is now."""
        stored = await asyncio.to_thread(self._saved_tests.visible, principal, test_id)
        return await self._queue(principal, stored.value, stored.id)

    async def run_again(self, principal: Principal, run_id: str) -> Result:
        """Queue a new run of the test as it was for this run."""
        _, job = await asyncio.to_thread(self._visible_runs.visible, principal, run_id)
        if job is None:
            raise Conflict("This run came from the command line. Run it again from there.")
        return await self._queue(
            principal, msgspec.json.decode(job.document, type=Test), job.test_id
        )

    async def stop_run(self, principal: Principal, run_id: str) -> Result:
        """Stop a run, and wait up to 5 s for its end. One that has ended stays as it is."""
        return await self._stop(principal, run_id, _STOP_PATIENCE_S)

    async def delete_run(self, principal: Principal, run_id: str) -> Deleted:
        """Delete a run and its requests. If it has not ended, it is stopped first."""
        if not (await self._stop(principal, run_id, _DELETE_PATIENCE_S)).has_ended:
            raise Conflict(
                "The run was asked to stop, and has not ended yet. Delete it when it has."
            )
        await self._dispatcher.notifier.catch_up()
        # If deleting takes longer than this, the dispatcher finishes it in the background.
        await asyncio.to_thread(remove, self._context.home, self._runs, run_id, 0.5)
        return Deleted(run_id)

    async def _queue(self, principal: Principal, test: Test, test_id: str | None) -> Result:
        result = await asyncio.to_thread(self._add, principal, test, test_id)
        self._dispatcher.wake()
        return result

    def _add(self, principal: Principal, test: Test, test_id: str | None) -> Result:
        settings = planned_settings(test, self._context)
        result = Result(
            id=new_run_id(),
            name=test.name,
            status="queued",
            started_at=now(),
            settings=settings,
            capacity=plan_test(test, self._context)[0].capacity or msgspec.UNSET,
        )
        documents = (result.to_json(), msgspec.json.encode(test).decode())
        if not self._jobs.add(
            result.id, *documents, owner_id=principal.id, test_id=test_id, most=MOST_QUEUED
        ):
            raise Conflict(
                f"You have {MOST_QUEUED} runs queued already. Wait for one to start, or stop one.",
                code="queue_full",
            )
        return result

    async def _stop(self, principal: Principal, run_id: str, patience_s: float) -> Result:
        deadline = time.monotonic() + patience_s
        result, _ = await asyncio.to_thread(self._visible_runs.visible, principal, run_id)
        if not result.has_ended:
            await asyncio.to_thread(ask_to_stop, self._context.home, self._runs, result)
        while not result.has_ended and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            result, _ = await asyncio.to_thread(self._visible_runs.visible, principal, run_id)
        self._dispatcher.wake()
        return result
