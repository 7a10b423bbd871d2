"""The user's workload, and one trial of it by the load tester."""

import asyncio
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.options import read_options
from tokenrig.loadtest.plan import Plan, make_plan
from tokenrig.loadtest.result import Level, Result
from tokenrig.loadtest.runner.preparation import prepare_run
from tokenrig.loadtest.runner.run import Run
from tokenrig.loadtest.runner.watcher import Watcher
from tokenrig.loadtest.slo import read_slos
from tokenrig.loadtest.workload.prompt_source import gather
from tokenrig.tuning.candidate_server import MODEL, CandidateServer
from tokenrig.tuning.document import Trial

_KEY = "CANDIDATE_KEY"
# The default SLO. Without one, a candidate could win by failing its longest requests.
_ALWAYS = "errors<1%"
# The SLO ratio of a metric that is undefined, or that exceeds a bound of zero.
_FAR = 1e9
_SHOWN = (
    *("endpoint", "dataset", "input_tokens", "input_tokens_max", "prefix_tokens", "turns"),
    *("max_tokens", "temperature", "ignore_eos", "slo", "seed"),
)


class Workload:
    """The constructor validates the options and the dataset, so that errors come before
    any trial.
    """

    def __init__(self, given: Mapping[str, Any], scratch: Path) -> None:
        self._given = {**given, "model": MODEL, "slo": given.get("slo") or [_ALWAYS]}
        if given.get("endpoint") == "embeddings":
            raise InvalidInput("tune compares ways to generate text. Leave --endpoint out.")
        prompt_source = gather(self._plan("http://127.0.0.1", "none", {}), scratch)
        self.settings, self.warnings = prompt_source.settings, prompt_source.warnings
        self._rows, self.repeats_rows = prompt_source.rows, False
        assert self.settings.concurrency is not None
        self.users = self.settings.concurrency[0]

    @property
    def has_own_prompts(self) -> bool:
        """Whether the user gave the prompts. If so, a reused server would have them in
        its cache.
        """
        return self.settings.input_tokens is None

    @property
    def inflates_speculation(self) -> bool:
        """A model repeats itself past its end or on random words, which is unusually easy
        to draft.
        """
        return self.settings.ignore_eos or not self.has_own_prompts

    def describe(self) -> dict[str, Any]:
        shown = {name: getattr(self.settings, name) for name in _SHOWN}
        return {"concurrency": self.users, **shown}

    async def trial(self, server: CandidateServer, number: int, length: Mapping[str, Any]) -> Trial:
        """Cancelling it ends its requests."""
        seed = (self.settings.seed + number) % 2**53
        plan = self._plan(server.url, server.key, {**length, "seed": seed})
        stopped, runs = threading.Event(), list[Run]()

        def execute() -> Result:
            with prepare_run(plan, Watcher()) as run:
                runs.append(run)
                if stopped.is_set():
                    run.stop()
                return run.execute()

        running = asyncio.ensure_future(asyncio.to_thread(execute))
        try:
            result = await asyncio.shield(running)
        except asyncio.CancelledError:
            stopped.set()
            for run in runs:
                run.stop()
            await asyncio.wait([running])
            raise
        if cause := server.exit_reason() or result.error:
            # Later lines are advice about bench's options, which doesn't apply here.
            raise TokenrigError(cause.partition("\n")[0])
        if self._rows and result.levels[0].requests.total > self._rows and not self.settings.turns:
            self.repeats_rows = True
        return self._read(result.levels[0], number)

    def _plan(self, url: str, key: str, changes: Mapping[str, Any]) -> Plan:
        options = read_options({**self._given, **changes, "url": url})
        # With no other variable, no proxy comes between.
        return make_plan(msgspec.structs.replace(options, api_key_env=_KEY), {_KEY: key})

    def _read(self, level: Level, number: int) -> Trial:
        if not level.output_tokens_per_s or not level.duration_s:
            raise TokenrigError("Its replies held no tokens.")
        bounds = {slo.text: slo.bound for slo in read_slos(self.settings.slo)}
        slo_ratios = [
            _FAR
            if v.value is None
            else v.value / bounds[v.slo]
            if bounds[v.slo]
            else _FAR * v.value
            for v in level.slos
        ]
        return Trial(
            round=number,
            output_tokens_per_s=level.output_tokens_per_s,
            requests=level.requests.total,
            duration_s=level.duration_s,
            ttft_p95_ms=level.ttft_ms.p95 if level.ttft_ms else None,
            tpot_p95_ms=level.tpot_ms.p95 if level.tpot_ms else None,
            slos=level.slos,
            strain=max(slo_ratios, default=0),
        )
