"""Gathers a run's levels and warnings into its result."""

import secrets
from datetime import UTC, datetime

from msgspec.structs import replace

from tokenrig.loadtest.advice import cautions, explain, users
from tokenrig.loadtest.measurement import Yardstick
from tokenrig.loadtest.plan import Plan, Synthetic
from tokenrig.loadtest.reply import Failed
from tokenrig.loadtest.result import Counts, Distribution, Level, Result, Settings, Status
from tokenrig.loadtest.stage import Stage
from tokenrig.loadtest.strain import strain
from tokenrig.loadtest.tally import Tally
from tokenrig.loadtest.target import Target
from tokenrig.loadtest.vitals import Vitals
from tokenrig.loadtest.workload import Workload


class Report:
    def __init__(self, target: Target, plan: Plan, workload: Workload, model: str) -> None:
        self._started = datetime.now(UTC)
        self._name = plan.name
        self._secrets = target.secrets
        self._settings = _settings(target, plan, workload, model)
        self._levels: list[Level] = []
        self._warnings: list[str] = []
        self._chief_failure: Failed | None = None

    def add_level(self, count: int, warmup: Stage | None, measured: Stage | None) -> None:
        """`measured` is `None` when the run ended during the warm-up."""
        stage = measured or Stage(Tally(Yardstick(self._settings.stream)), Vitals(), 0, None)
        tally, vitals = stage.tally, stage.vitals
        warmed = warmup.tally.counts if warmup else Counts()
        if not (warmed.total or tally.counts.total):
            return
        level = tally.level(count, warmed, Distribution.of(vitals.lags_ms), stage.peak_in_flight)
        if reason := strain(level, vitals.cpu_s, vitals.wall_s):
            level = replace(level, client=replace(level.client, limited=True))
            self._warnings.append(
                f"At {users(count)}, the tester itself was a limit: {reason}. These figures are "
                "not the server's alone. Give the tester a core of its own, or use fewer users."
            )
        self._levels.append(level)
        if warmup:
            self._note_failures(count, warmup.tally, "warm-up requests")
        self._note_failures(count, tally, "requests")
        for cause, _ in tally.errors.most_common(1):
            self._chief_failure = self._chief_failure or tally.examples[cause]

    def result(self, *, stopped: bool, error: str | None) -> Result:
        status: Status = "completed"
        if stopped:
            status, error = "stopped", None
        elif error:
            status = "failed"
        elif not any(level.requests.ok for level in self._levels):
            why = explain(self._chief_failure, self._secrets) if self._chief_failure else ""
            status, error = "failed", f"No request succeeded. {why}"
        return Result(
            id=f"{self._started:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}",
            name=self._name,
            status=status,
            error=error,
            started_at=self._started.isoformat(timespec="seconds"),
            settings=self._settings,
            warnings=[*self._warnings, *cautions(self._settings, self._levels)],
            levels=self._levels,
        )

    def _note_failures(self, count: int, tally: Tally, kind: str) -> None:
        for cause, failed in tally.errors.most_common():
            example = self._secrets.quote(tally.examples[cause].detail)
            self._warnings.append(
                f"At {users(count)}, {failed} of {tally.counts.total} {kind} failed with "
                f"{cause}: {example}"
            )


def _settings(target: Target, plan: Plan, workload: Workload, model: str) -> Settings:
    synthetic = plan.prompts if isinstance(plan.prompts, Synthetic) else None
    return Settings(
        url=target.shown_url,
        endpoint=target.endpoint,
        model=model,
        concurrency=plan.concurrency,
        requests=plan.length.requests,
        requests_per_user=plan.length.requests_per_user,
        duration_s=plan.length.duration_s,
        warmup=plan.warmup,
        input_tokens=synthetic.input_tokens if synthetic else None,
        prefix_tokens=synthetic.prefix_tokens if synthetic else None,
        max_tokens=workload.max_tokens,
        temperature=workload.temperature,
        stream=plan.request.stream,
        ignore_eos=workload.ignore_eos,
        tokenizer=plan.tokenizer,
        seed=plan.seed,
    )
