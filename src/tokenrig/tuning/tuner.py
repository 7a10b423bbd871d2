"""Runs the steps that `search.py` chooses, and owns the rows that record their results."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.tuning.candidates import SearchSpace, is_low_precision
from tokenrig.tuning.document import Candidate, Row, State, Trial
from tokenrig.tuning.model_under_test import ModelUnderTest
from tokenrig.tuning.ranking import best_first, meets
from tokenrig.tuning.search import Clock, Step, finalists, next_step
from tokenrig.tuning.server_pool import ServerPool
from tokenrig.tuning.top_token_agreement import (
    Reference,
    find_agreement,
    make_reference,
    stored_reference,
)
from tokenrig.tuning.workload import Workload

# Fractions of the budget: how long the first trial sends requests, and the most for the reference.
_TRIAL, _REFERENCE = 1 / 90, 0.25
# A trial is dropped after this many times the leader's duration. The second factor applies when
# replies vary in length.
_PATIENCE, _LOOSE_PATIENCE = 1.7, 3
_TESTER_S = 2
# For our own start, for ending the servers and for writing the findings.
_CLOSING_S = 2


class Tuner:
    def __init__(
        self,
        model: ModelUnderTest,
        workload: Workload,
        space: SearchSpace,
        server_pool: ServerPool,
        *,
        budget_s: float,
        min_agreement: float,
        began: float,
    ) -> None:
        self._model, self._workload = model, workload
        self._space, self._server_pool = space, server_pool
        self._budget_s = budget_s - min(_CLOSING_S, budget_s / 2)
        self._min_agreement, self._began = min_agreement, began
        self._agreements: dict[object, float] = {}
        # The first trial settles how many requests all the others have.
        self._length: dict[str, Any] = {"duration": max(0.001, _TRIAL * budget_s)}
        self.rows: list[Row] = []
        self.reference: Reference | None = None
        self.reference_failure: str | None = None

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    async def run(
        self, references: Sequence[Candidate], on_trial: Callable[[Row, Trial | None], None]
    ) -> None:
        """`on_trial` is called after each trial, and with None for a candidate that gets
        no trial.
        """
        try:
            await self._find_reference(references)
            while step := next_step(self._space, self.rows, self._clock()):
                if step.round == 0:
                    self.rows.append(row := await self._screen(step.candidates[0], step))
                    on_trial(row, row.trials[0] if row.trials else None)
                    leaders = (*finalists(self.rows), *best_first(self.rows)[:1])
                    await self._server_pool.keep_only(dict.fromkeys(r.candidate for r in leaders))
                elif not await self._run_final_round(step, on_trial):
                    break
        finally:
            await self._server_pool.keep_only()

    def _clock(self) -> Clock:
        return Clock(self.elapsed_s, self._budget_s, self._server_pool.warm)

    async def _find_reference(self, references: Sequence[Candidate]) -> None:
        if not references:
            return
        self.reference = stored_reference(self._model)
        try:
            async with asyncio.timeout(_REFERENCE * self._budget_s):
                for candidate in references:
                    self.reference = self.reference or await self._make_reference(candidate)
        except TimeoutError:
            self.reference_failure = "It took over a quarter of the budget. Raise --budget."
        if self.reference is not None:
            self._agreements[self.reference.candidate.numerics] = 1

    async def _make_reference(self, candidate: Candidate) -> Reference | None:
        try:
            server = await self._server_pool.server(candidate)
            return await make_reference(server, candidate, self._model)
        except InvalidInput:
            raise
        except TokenrigError as error:
            self.reference_failure = self.reference_failure or error.message
            return None
        finally:
            await self._server_pool.keep_only()

    async def _screen(self, candidate: Candidate, step: Step) -> Row:
        row = Row(candidate=candidate, present=candidate == self._space.present)
        if self.reference is None and self._min_agreement and self._is_new_loss(candidate):
            reason = "4 bits, and no agreement to judge them by. --min-agreement 0 lets them in."
            return replace(row, state="low_quality", reason=reason)
        allowed_s, stage, patience_s = step.deadline_s - self.elapsed_s, "start", self._patience()
        try:
            async with asyncio.timeout(allowed_s):
                server = await self._server_pool.server(candidate)
                stage, started_s = "measure of agreement", self.elapsed_s
                if self.reference is not None and candidate.numerics not in self._agreements:
                    self._agreements[candidate.numerics] = await find_agreement(
                        server, candidate, self._model, self.reference
                    )
                agreement = self._agreements.get(candidate.numerics)
                row = replace(
                    row, agreement=agreement, start_s=self._server_pool.start_s[candidate]
                )
                row = replace(row, agreement_s=self.elapsed_s - started_s)
                if agreement is not None and agreement < self._min_agreement:
                    reason = f"Its agreement is under --min-agreement {self._min_agreement:g}."
                    row = replace(row, state="low_quality", reason=reason)
                    if not row.present:
                        return row
                stage = "trial"
                try:
                    async with asyncio.timeout(patience_s):
                        trial = await self._workload.trial(server, 0, self._length)
                except TimeoutError:
                    reason = f"It had not done in {patience_s:.0f} s what the leader did in "
                    reason += f"{best_first(self.rows)[0].trials[0].duration_s:.1f} s."
                    return replace(row, state="dropped", reason=reason)
        except TimeoutError:
            reason = f"Its time ran out after {allowed_s:.0f} s, in its {stage}. It hung, or needs "
            state: State = "dropped" if best_first(self.rows) else "failed"
            return replace(row, state=state, reason=f"{reason}a larger --budget.")
        except InvalidInput:
            raise
        except TokenrigError as error:
            return replace(row, state="failed", reason=error.message)
        self._length = {"requests": max(trial.requests, self._workload.users)}
        return replace(row, trials=(trial,))

    def _is_new_loss(self, candidate: Candidate) -> bool:
        return is_low_precision(candidate) and not is_low_precision(self._space.present)

    def _patience(self) -> float | None:
        """Returns a trial's time limit.

        There is none while the leader misses an SLO, since a slower candidate may then be the best.
        """
        order = best_first(self.rows)
        if not order or not meets(order[0]):
            return None
        factor = _PATIENCE if self._workload.settings.ignore_eos else _LOOSE_PATIENCE
        return factor * order[0].trials[0].duration_s + _TESTER_S

    async def _run_final_round(
        self, step: Step, on_trial: Callable[[Row, Trial | None], None]
    ) -> bool:
        """Returns whether there was time for the whole round."""
        await self._server_pool.keep_only(step.candidates)
        for candidate in step.candidates:
            index = [row.candidate for row in self.rows].index(candidate)
            row, trial = self.rows[index], None
            usual_s = (row.start_s or 0) + row.trials[0].duration_s + _TESTER_S
            left_s, hung_s = step.deadline_s - self.elapsed_s, 5 * usual_s
            try:
                async with asyncio.timeout(min(left_s, hung_s)):
                    server = await self._server_pool.server(candidate)
                    trial = await self._workload.trial(server, step.round, self._length)
                row = replace(row, unmatched=trial)
            except TimeoutError:
                if left_s < hung_s:
                    return False
                reason = f"It hung in the final: a trial was not over after {hung_s:.0f} s."
                row = replace(row, state="failed", reason=reason)
            except TokenrigError as error:
                row = replace(row, state="failed", reason=f"In the final: {error.message}")
            self.rows[index] = row
            on_trial(row, trial)
            await self._server_pool.keep_only(
                [c for c in step.candidates if trial or c != candidate]
            )
        self.rows = [
            replace(row, trials=(*row.trials, row.unmatched), unmatched=None)
            if row.unmatched
            else row
            for row in self.rows
        ]
        return True
