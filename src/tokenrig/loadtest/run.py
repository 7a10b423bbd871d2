"""A whole run: its levels in turn, and the result."""

import asyncio
import contextlib
from collections.abc import Callable

from tokenrig.config.machine import raise_open_file_limit
from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.advice import explain, users
from tokenrig.loadtest.closed_loop import ClosedLoop
from tokenrig.loadtest.dialer import Dialer
from tokenrig.loadtest.discovery import only_model
from tokenrig.loadtest.measurement import Yardstick
from tokenrig.loadtest.plan import Length, Plan
from tokenrig.loadtest.refusals import Trial
from tokenrig.loadtest.reply import refusal
from tokenrig.loadtest.report import Report
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.stage import Stage, perform, unless_stopped
from tokenrig.loadtest.target import Target
from tokenrig.loadtest.tokenizer import Tokenizer
from tokenrig.loadtest.workload import Supply, Workload

_OTHER_FILES = 64


class Run:
    """Making one checks everything that can be checked without the server."""

    def __init__(self, target: Target, plan: Plan) -> None:
        _reserve_files(max(plan.concurrency))
        self._target, self._plan = target, plan
        tokenizer = Tokenizer(plan.tokenizer) if plan.tokenizer else None
        self._workload = Workload(plan, tokenizer)
        count = tokenizer.count if tokenizer else None
        self._yardstick = Yardstick(plan.request.stream, count, self._workload.input_tokens)
        self._dialer = Dialer(target.address, plan.timeouts)
        self._trial = Trial()
        self._stop = asyncio.Event()
        self._error: str | None = None

    def stop(self) -> None:
        """Cancels the requests in flight. `execute` then returns what was measured."""
        self._stop.set()

    async def execute(self, announce: Callable[[str], None]) -> Result | None:
        """`None` if it was stopped before it knew which model to measure."""
        model = self._plan.model or await self._discover()
        if model is None:
            return None
        report = Report(self._target, self._plan, self._workload, model)
        with contextlib.closing(self._dialer):
            for index, count in enumerate(self._plan.concurrency):
                if not self._may_go_on:
                    break
                announce(f"Measuring with {users(count)}...")
                await self._level(count, self._workload.supply(index, self._target, model), report)
        return report.result(stopped=self._stop.is_set(), error=self._error)

    @property
    def _may_go_on(self) -> bool:
        return self._error is None and not self._stop.is_set()

    async def _discover(self) -> str | None:
        # Its own dialer: how this reply's connection ends says nothing about a stream's.
        with contextlib.closing(Dialer(self._target.address, self._plan.timeouts)) as dialer:
            return await unless_stopped(only_model(self._target, dialer), self._stop)

    async def _level(self, count: int, supply: Supply, report: Report) -> None:
        plan, warmup = self._plan, None
        if plan.warmup:
            warmup = await self._stage(count, Length(requests=plan.warmup), supply)
        measured = await self._stage(count, plan.length, supply) if self._may_go_on else None
        report.add_level(count, warmup, measured)

    async def _stage(self, count: int, length: Length, supply: Supply) -> Stage:
        load = ClosedLoop(count, length, supply, self._plan.timeouts.total_s)
        stage = await perform(load, self._dialer, self._trial, self._yardstick, self._stop)
        if self._trial.refusal and (failure := refusal(self._trial.refusal)):
            self._error = f"The run was ended early. {explain(failure, self._target.secrets)}"
        self._error = stage.error or self._error
        return stage


def _reserve_files(connections: int) -> None:
    wanted = connections + _OTHER_FILES
    # A connection that is being closed and its successor are open together for a moment.
    limit = raise_open_file_limit(wanted + connections)
    if limit < wanted:
        raise InvalidInput(
            f"{users(connections)} need {wanted} open files, and the limit is {limit}. "
            "Raise the hard limit (ulimit -Hn), or lower --concurrency."
        )
