"""Carries out a load test for the command line: signals, output and the exit code."""

import contextlib
import os
import signal
from typing import Any

import typer

from tokenrig.cli.output import check_distinct_outputs, check_writable, show, write_output
from tokenrig.cli.render.progress import choose_watcher
from tokenrig.cli.render.result import render
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.options import read_options
from tokenrig.loadtest.plan import make_plan
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.runner.preparation import prepare_run
from tokenrig.loadtest.runner.signals import stopping_on

_INTERRUPTED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def measure(given: dict[str, Any], json: str | None, html: str | None, *, echo: bool) -> None:
    plan = make_plan(read_options(given), os.environ)
    check_distinct_outputs(json, html)
    if echo and plan.settings.endpoint == "embeddings":
        raise InvalidInput("--show does not apply to embeddings. Leave it out.")
    check_writable("--json", json)
    check_writable("--html", html)
    watcher = choose_watcher(plan.secrets if echo else None, plan.settings.endpoint)
    with prepare_run(plan, watcher) as run, stopping_on(_SIGNALS, run.stop):
        result = run.execute()
    # Each output is written even if another fails. The callbacks run in reverse order.
    with contextlib.ExitStack() as outputs:
        if html is not None:
            outputs.callback(_write_report, result, html)
        outputs.callback(show, render(result), json, html)
        if json is not None:
            outputs.callback(write_output, json, result.to_json())
    if result.status == "stopped":
        raise typer.Exit(_INTERRUPTED)
    if result.error:
        raise TokenrigError(result.error)
    if result.search and result.search.load is None:
        raise TokenrigError("No load was found that meets the SLOs.")
    if result.slo_met is False:
        missed = (v.slo for level in result.levels for v in level.slos if not v.met)
        raise TokenrigError(f"SLOs were missed: {', '.join(dict.fromkeys(missed))}.")
    if result.settings.slo and result.slo_met is None and not result.search:
        raise TokenrigError("Part of the load was lost, so the SLOs were not shown to be met.")


def _write_report(result: Result, destination: str) -> None:
    from tokenrig.loadtest.history import History
    from tokenrig.loadtest.report.html import render_report

    with History() as history:
        write_output(destination, render_report(history, result))
