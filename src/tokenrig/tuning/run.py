"""Sets up a whole search, and writes its findings with notes for the user."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tokenrig.config.engine_specs import ENGINES
from tokenrig.config.machine import has_gpu
from tokenrig.core.errors import TokenrigError
from tokenrig.core.scratch import scratch_in
from tokenrig.loadtest.runner.preparation import new_run_id
from tokenrig.tuning.candidates import (
    READ_GGUF,
    TUNABLE,
    build_search_space,
    install_line,
    is_installed,
    references,
    suits,
)
from tokenrig.tuning.document import Candidate, Findings, Row, Status, Trial
from tokenrig.tuning.model_under_test import ModelUnderTest
from tokenrig.tuning.ranking import rank
from tokenrig.tuning.search import untried
from tokenrig.tuning.server_pool import ServerPool
from tokenrig.tuning.tuner import Tuner
from tokenrig.tuning.workload import Workload


def workload_notes(workload: Workload, present: Candidate) -> Iterator[str]:
    yield from workload.warnings
    if workload.inflates_speculation:
        kept = " It was off in the trials, and its setting is kept." * bool(present.speculation)
        yield (
            "Speculation was not tried: random words and --ignore-eos make a model repeat itself, "
            f"which flatters it. Give --dataset or --prompt, without --ignore-eos.{kept}"
        )
    if workload.repeats_rows:
        yield "Trials repeated the dataset's rows, which a cache then answers. Give it more rows."
    if workload.settings.prompt is not None:
        yield (
            "Within a trial, --prompt is answered from the cache after its first time. If your "
            "prompts differ, give --dataset."
        )


def missing_engine_notes(model: ModelUnderTest, *, on_gpu: bool) -> Iterator[str]:
    for engine in TUNABLE:
        if suits(model, engine, on_gpu=on_gpu) and not is_installed(model, engine):
            yield f"{engine} is not installed, and may be faster here. {install_line(engine)}"


def lost_feature_notes(model: ModelUnderTest, winner: Candidate) -> Iterator[str]:
    present = model.settings.engine
    if lost := sorted(ENGINES[present].capabilities - ENGINES[winner.engine].capabilities):
        yield f"Unlike {present}, {winner.engine} refuses requests with: {', '.join(lost)}."
    before, after = model.table(model.candidate(present)), model.table(winner)
    if dropped := [key for key in before if key not in after and not hasattr(winner, key)]:
        yield f"{winner.engine} has no use for {', '.join(dropped)}, and ran without."


def conversion_notes(
    converted: Mapping[tuple[str, str | None], set[Path]], kept: Sequence[Candidate]
) -> Iterator[str]:
    def is_needed(engine: str, weights: str | None) -> bool:
        readers = READ_GGUF if engine in READ_GGUF else (engine,)
        return any(c.weights == weights and c.engine in readers for c in kept)

    spare = [path for family in converted if not is_needed(*family) for path in converted[family]]
    if spare:
        listed = "".join(f"\n  {path} ({_size(path) / 1e6:,.0f} MB)" for path in sorted(spare))
        yield f"Only the search needed these converted weights. You may delete them:{listed}"


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(file.stat().st_size for file in (path, *path.glob("**/*")) if file.is_file())
    return 0


class Tuning:
    """Its budget runs from `began`, on the monotonic clock."""

    def __init__(
        self,
        model: ModelUnderTest,
        workload: Workload,
        scratch: Path,
        *,
        engines: Sequence[str] | None,
        budget_s: float,
        min_agreement: float,
        began: float,
    ) -> None:
        self.id = new_run_id()
        self._model, self._workload = model, workload
        self._budget_s, self._min_agreement = budget_s, min_agreement
        self._on_gpu = on_gpu = has_gpu(os.environ)
        speculates = not workload.inflates_speculation
        self._space, self._ruled_out = build_search_space(
            model, engines, workload.users, speculates=speculates, on_gpu=on_gpu
        )
        self._server_pool = ServerPool(model, workload, scratch, on_gpu=on_gpu)
        self._tuner = Tuner(
            model,
            workload,
            self._space,
            self._server_pool,
            budget_s=budget_s,
            min_agreement=min_agreement,
            began=began,
        )

    async def run(self, on_trial: Callable[[Row, Trial | None], None]) -> None:
        await self._tuner.run(references(self._model), on_trial)

    def findings(self, status: Status) -> Findings:
        tuner, space = self._tuner, self._space
        left = [
            Row(candidate=candidate, present=candidate == space.present, state="not_tried")
            for candidate in untried(space, tuner.rows)
        ]
        ranking = rank(tuner.rows)
        winner = ranking[0].row if ranking and ranking[0].slo_met else None
        best = None if winner is None else tuner.rows[winner].candidate
        table = None if best is None else self._model.table(best)
        reference = tuner.reference
        return Findings(
            id=self.id,
            status=status,
            model=self._model.name,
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
        model, tuner, present = self._model, self._tuner, self._space.present
        if not model.unquantized:
            yield "Agreement is unknown: the model's files hold no unquantized weights to compare."
        elif tuner.reference is None and tuner.reference_failure:
            yield f"Agreement is unknown: the unquantized model failed. {tuner.reference_failure}"
        if best is not None:
            yield from lost_feature_notes(model, best)
        yield from workload_notes(self._workload, present)
        yield from missing_engine_notes(model, on_gpu=self._on_gpu)
        yield from conversion_notes(self._server_pool.converted, [present, best or present])


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Makes a temporary TOKENRIG_HOME, so that trials stay out of the user's own runs."""
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(scratch_in(folder))
        except OSError as error:
            raise TokenrigError(
                f"Cannot write in {folder}: {error.strerror}. Set TOKENRIG_HOME to another folder."
            ) from None
        for name, value in {"TOKENRIG_HOME": str(scratch), "TOKENRIG_DATABASE_URL": ""}.items():
            stack.callback(_set, name, os.environ.get(name))
            _set(name, value)
        yield scratch


def _set(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value
