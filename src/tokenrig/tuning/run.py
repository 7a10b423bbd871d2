"""A whole search, from its options to its findings."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tokenrig.config.machine import has_gpu
from tokenrig.loadtest.runner.preparation import new_run_id
from tokenrig.tuning import run_notes
from tokenrig.tuning.candidates import draw_up, references
from tokenrig.tuning.findings import Candidate, Findings, Row, Status, Trial
from tokenrig.tuning.model_under_test import Subject
from tokenrig.tuning.ranking import rank
from tokenrig.tuning.search import untried
from tokenrig.tuning.server_pool import Stable
from tokenrig.tuning.tuner import Tuner
from tokenrig.tuning.workload import Workload


class Tuning:
    """Its budget runs from `began`, on the monotonic clock."""

    def __init__(
        self,
        subject: Subject,
        workload: Workload,
        scratch: Path,
        *,
        engines: Sequence[str] | None,
        budget_s: float,
        min_agreement: float,
        began: float,
    ) -> None:
        self.id = new_run_id()
        self._subject, self._workload = subject, workload
        self._budget_s, self._min_agreement = budget_s, min_agreement
        self._on_gpu = on_gpu = has_gpu(os.environ)
        speculates = not workload.flatters_speculation
        self._space, self._ruled_out = draw_up(
            subject, engines, workload.users, speculates=speculates, on_gpu=on_gpu
        )
        self._stable = Stable(subject, workload, scratch, on_gpu=on_gpu)
        self._tuner = Tuner(
            subject,
            workload,
            self._space,
            self._stable,
            budget_s=budget_s,
            min_agreement=min_agreement,
            began=began,
        )

    async def run(self, tell: Callable[[Row, Trial | None], None]) -> None:
        await self._tuner.run(references(self._subject), tell)

    def findings(self, status: Status) -> Findings:
        tuner, space = self._tuner, self._space
        left = [
            Row(candidate=candidate, present=candidate == space.present, state="not_tried")
            for candidate in untried(space, tuner.rows)
        ]
        ranking = rank(tuner.rows)
        winner = ranking[0].row if ranking and ranking[0].slo_met else None
        best = None if winner is None else tuner.rows[winner].candidate
        table = None if best is None else self._subject.table(best)
        reference = tuner.reference
        return Findings(
            id=self.id,
            status=status,
            model=self._subject.name,
            workload=self._workload.describe(),
            budget_s=self._budget_s,
            elapsed_s=tuner.elapsed_s,
            min_agreement=self._min_agreement,
            reference=reference.candidate if reference else None,
            agreement_tokens=len(reference.predictions) if reference else None,
            rows=[*tuner.rows, *self._ruled_out, *left],
            ranking=ranking,
            winner=winner,
            # A program's variables may be keys.
            configuration=table and {key: table[key] for key in table if key != "env"},
            notes=list(self._notes(best)),
        )

    def _notes(self, best: Candidate | None) -> Iterator[str]:
        subject, tuner, present = self._subject, self._tuner, self._space.present
        if not subject.unquantized:
            yield "Agreement is unknown: the model's files hold no unquantized weights to compare."
        elif tuner.reference is None and tuner.reference_failure:
            yield f"Agreement is unknown: the unquantized model failed. {tuner.reference_failure}"
        if best is not None:
            yield from run_notes.on_losses(subject, best)
        yield from run_notes.on_workload(self._workload, present)
        yield from run_notes.on_engines(subject, on_gpu=self._on_gpu)
        yield from run_notes.on_conversions(self._stable.converted, [present, best or present])
