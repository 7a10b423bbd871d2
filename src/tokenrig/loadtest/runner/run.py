"""Runs a load test's levels in turn, and builds its result."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tokenrig.loadtest.failure_remedies import explain
from tokenrig.loadtest.model_names import mixed_models
from tokenrig.loadtest.plan import Plan
from tokenrig.loadtest.recording.reply_reader import Failed
from tokenrig.loadtest.recording.result_writer import ResultWriter, now
from tokenrig.loadtest.result import Result, Settings, Status
from tokenrig.loadtest.runner.provider_probe import Prober
from tokenrig.loadtest.runner.stages import Stages
from tokenrig.loadtest.runner.watcher import Watcher
from tokenrig.loadtest.runner.worker_pool import WorkerPool

if TYPE_CHECKING:
    from tokenrig.loadtest.metrics.samples import Samples

# A level that --max-total-tokens cut to less than this share of its length has not shown that it
# meets its SLOs.
_ENOUGH_FOR_SLOS = 0.8


class Run:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        rows: int | None,
        result: Result,
        worker_pool: WorkerPool,
        result_writer: ResultWriter,
        watcher: Watcher,
    ) -> None:
        self._plan, self._settings, self._rows, self._result = plan, settings, rows, result
        self._result_writer, self._watcher = result_writer, watcher
        self._prober = Prober(
            plan, settings, worker_pool, result_writer.recorder.folder, self._must_stop
        )
        self._stages = Stages(
            worker_pool,
            result_writer.recorder,
            settings,
            watcher,
            self._must_stop,
            self._prober,
            self._adjusted,
        )
        self._adjustment_warning: str | None = None
        self._stop_asked = self._stopped = False
        self._chief_failure: Failed | None = None
        # The time from the first request's start to the last request's start, in the latest level.
        self._sending_s = 0.0

    def stop(self) -> None:
        """Safe in any thread or in a signal handler. `execute` then returns what was measured."""
        self._stop_asked = True

    def execute(self) -> Result:
        self._watcher.run_began(self._result.id)
        self._adjusted()
        self._levels()
        from tokenrig.loadtest.metrics.result_builder import finalized, with_warnings

        result = finalized(
            with_warnings(self._result, *self._final_warnings()), *self._ending(), ended_at=now()
        )
        unstored = self._result_writer.finish(result)
        return with_warnings(result, unstored) if unstored else result

    def _levels(self) -> None:
        for level in range(len(self._settings.loads())):
            if self._may_go_on():
                self._level(level)

    def _adjusted(self) -> None:
        """Records how requests are changed for this server, before any such request is sent."""
        clauses, result = self._prober.adjustments(), self._result
        if not clauses or clauses == result.adjustments:
            return
        others = [warning for warning in result.warnings if warning != self._adjustment_warning]
        self._adjustment_warning = f"So that the server accepts the requests, {'; '.join(clauses)}."
        self._result = replace(
            result, adjustments=clauses, warnings=[*others, self._adjustment_warning]
        )
        self._result_writer.save(self._result)

    def _review(self, index: int, samples: "Samples") -> None:
        """A hook in which a capacity search judges each level before it is stored."""

    def _may_go_on(self) -> bool:
        return not (self._result.error or self._result_writer.error) and self._stages.may_go_on

    def _must_stop(self) -> bool:
        self._stopped = self._stopped or self._stop_asked or self._result_writer.was_asked_to_stop()
        return self._stopped

    def _level(self, level: int) -> None:
        stages, result_writer = self._stages, self._result_writer
        if stages.settings.warmup:
            stages.perform(level, warmup=True)
            result_writer.catch_up()
        measured = not stages.settings.warmup or stages.may_go_on
        if measured:
            stages.perform(level, warmup=False)
            result_writer.catch_up()
        # Not imported sooner, so that the first request isn't kept waiting for numpy.
        from tokenrig.loadtest.metrics.digests import Digests
        from tokenrig.loadtest.metrics.level import ClientLoad
        from tokenrig.loadtest.metrics.result_builder import with_level, with_warnings

        digests = Digests(result_writer.database)
        reading = digests.read(self._result, level, result_writer.recorder.records(level))
        samples = reading.samples
        starts = samples.every["start_s"]
        self._sending_s = float(starts.max() - starts.min()) if len(starts) else 0
        recording_lag_s = result_writer.recorder.tally.recording_lag_s
        effort = ClientLoad(stages.lags_ms, stages.cpu_share, recording_lag_s, stages.lost_load)
        cut_short = stages.left_early or stages.lost_load or not stages.may_go_on
        self._result, stages.losses = with_warnings(self._result, *stages.losses), []
        self._result = with_level(
            self._result, samples, effort if measured else ClientLoad(), cut_short=cut_short
        )
        if len(self._result.levels) > level:
            self._review(level, samples)
        result_writer.save(self._result)
        for cause, _ in samples.outcomes.errors.most_common(1):
            self._chief_failure = Failed(cause, samples.outcomes.examples[cause])
        if len(self._result.levels) > level:
            if result_writer.is_writing:
                # Any error is ignored, because the digest can be rebuilt later and the run can't.
                with contextlib.suppress(Exception):
                    digests.keep(self._result, level, reading)
            self._watcher.level_ended(self._result.levels[level])

    def _ending(self) -> tuple[Status, str | None]:
        stages = self._stages
        if error := stages.error or self._result_writer.error:
            return "interrupted", error
        if self._result.error:
            return "failed", self._result.error
        if self._stopped:
            return "stopped", None
        if stages.refusal:
            said = Failed(stages.refusal.cause, self._plan.secrets.quote(stages.refusal.detail))
            return "failed", f"The run was ended early. {explain(said)}"
        if any(level.requests.ok for level in self._result.levels):
            error = mixed_models(self._result) or self._shortfall()
            return "failed" if error else "completed", error
        if self._chief_failure is None and stages.out_of_tokens:
            remedy = "Raise it" + (", or give fewer --processes" * (self._settings.processes > 1))
            return "failed", f"--max-total-tokens left no room for a measured request. {remedy}."
        why = explain(self._chief_failure) if self._chief_failure else ""
        return "failed", f"No request succeeded. {why}"

    def _shortfall(self) -> str | None:
        """Why a run in which requests succeeded has still not measured what it was asked to."""
        settings, last = self._settings, self._result.levels[-1]
        missing = ", ".join(self._result.unmeasured_loads())
        if not self._stages.out_of_tokens:
            return f"The run ended early, with nothing measured at {missing}." if missing else None
        # The token cap may set the length of a single level, once that has reached its full load.
        sent, users = last.requests.total, last.concurrency
        # At a fixed rate, the load builds up at least until the first reply has ended.
        loaded = sent >= users if users else sent > last.client.peak_in_flight
        # In open loop, the time that the last replies took was not spent under the load.
        loaded_s = (last.duration_s or 0) if users else self._sending_s
        ramped = loaded_s >= (settings.ramp_s or 0)
        if len(settings.loads()) == 1 and loaded and ramped and not settings.trace:
            asked = settings.requests or (settings.requests_per_user or 0) * (users or 1)
            share = loaded_s / settings.duration_s if settings.duration_s else sent / asked
            if not settings.slo or share >= _ENOUGH_FOR_SLOS:
                return None
            return (
                f"--max-total-tokens ended {last.label} at {share:.0%} of its length, which is too "
                "soon to show that the SLOs are met. Raise it, or ask for a shorter level."
            )
        lost = f"Nothing was measured at {missing}" if missing else f"It cut {last.label} short"
        return f"--max-total-tokens ended the run early. {lost}. Raise it, or ask for less load."

    def _final_warnings(self) -> Iterator[str]:
        stages, cap = self._stages, self._settings.max_total_tokens
        if cap and (stages.out_of_tokens or stages.tokens_spent > cap):
            yield (
                f"The run ended at --max-total-tokens, having spent {stages.tokens_spent:,} of "
                f"{cap:,}. Its last level may be shorter and lighter than asked."
            )
        if self._rows and stages.rows_reached > self._rows:
            yield (
                f"The dataset's {self._rows:,} rows were not enough, and some were repeated. "
                "A server may answer repeats from its cache."
            )
