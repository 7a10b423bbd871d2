"""Runs `tokenrig tune`, and handles its signals, output, configuration file and exit code."""

import asyncio
import contextlib
import logging
import signal
import time
from pathlib import Path
from typing import Any

import typer

from tokenrig.cli.output import check_writable, opened, show, write_output
from tokenrig.cli.render.tune import progress_line, render
from tokenrig.cli.settings import gather_settings
from tokenrig.config.machine import home_folder, usable_cores
from tokenrig.config.settings import seconds
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.textfile import json_text
from tokenrig.loadtest.runner.signals import stopping_on
from tokenrig.tuning.candidates import read_engines
from tokenrig.tuning.config_output import edit_for, holds
from tokenrig.tuning.document import Findings, Row, Trial
from tokenrig.tuning.model_under_test import ModelUnderTest, inspect_model
from tokenrig.tuning.run import Tuning, scratch_folder
from tokenrig.tuning.workload import Workload

log = logging.getLogger("tokenrig")

_INTERRUPTED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def search(
    model: str,
    given: dict[str, Any],
    *,
    config: Path | None,
    budget: str,
    engines: str | None,
    min_agreement: float,
    write: Path | None,
    json: str | None,
) -> None:
    budget_s, asked = seconds(budget, "--budget"), read_engines(engines)
    if not 0 <= min_agreement <= 1:
        raise InvalidInput("--min-agreement is a share from 0 to 1, such as 0.9.")
    check_writable("--json", json)
    if write is not None and config is None and holds(write, model):
        log.info("Using %s", config := write)
    settings, (name,) = gather_settings(config, [model], {})
    for file in filter(None, (config or Path("tokenrig.toml"), write)):
        if json is not None and Path(json).resolve() == file.resolve():
            raise InvalidInput(f"--json would write over {file}. Give it a file of its own.")
    folder = home_folder() / "tunings"
    with scratch_folder(folder) as scratch:
        workload = Workload(given, scratch)
        subject = inspect_model(name, settings, usable_cores())
        if write is not None:
            edit_for(write, name, subject.table(subject.candidate(subject.settings.engine)))
            check_writable("--write", str(write.absolute()))
        tuning = Tuning(
            subject,
            workload,
            scratch,
            engines=asked,
            budget_s=budget_s,
            min_agreement=min_agreement,
            began=time.monotonic(),
        )
        record = str(folder / f"{tuning.id}.json")
        log.info("Tuning %s for at most %g s. What is measured goes to %s", name, budget_s, record)
        findings = asyncio.run(_follow(tuning, record))
    # Each output is written even if another fails. The callbacks run in reverse order.
    with contextlib.ExitStack() as outputs:
        if write is not None:
            outputs.callback(_write, write, subject, findings, json)
        outputs.callback(show, render(findings), json)
        if json is not None:
            outputs.callback(write_output, json, json_text(findings))
    if findings.status != "completed":
        raise typer.Exit(_INTERRUPTED)
    if findings.winner is None:
        raise TokenrigError("There is no winner. The table says why.")


async def _follow(tuning: Tuning, record: str) -> Findings:
    def keep(findings: Findings) -> None:
        try:
            write_output(record, json_text(findings))
        except TokenrigError as error:
            log.warning("%s", error.message)

    def tell(row: Row, trial: Trial | None) -> None:
        keep(findings := tuning.findings("unfinished"))
        log.info("%4.0f s  %s", findings.elapsed_s, progress_line(row, trial))

    def stop() -> None:
        # A second cancellation would interrupt the shutdown of the servers.
        if len(came) == 1:
            loop.call_soon_threadsafe(running.cancel)

    running, loop = asyncio.create_task(tuning.run(tell)), asyncio.get_running_loop()
    with stopping_on(_SIGNALS, stop) as came:
        await asyncio.wait([running])
    if not running.cancelled():
        running.result()
    keep(findings := tuning.findings("interrupted" if came else "completed"))
    return findings


def _write(path: Path, subject: ModelUnderTest, findings: Findings, json: str | None) -> None:
    if findings.winner is None or findings.status != "completed":
        cause = "there is no winner" if findings.winner is None else "the search was interrupted"
        show(f"\n{path} was not changed: {cause}.", json)
        return
    # It is read again, since it may have been edited meanwhile.
    edit = edit_for(path, subject.name, subject.table(findings.rows[findings.winner].candidate))
    with opened(str(path.absolute())) as file:
        file.write(edit.content)
    removed = f" Removed, as the winner runs without: {', '.join(edit.removed)}."
    show(f"\nWritten to {path}.{removed * bool(edit.removed)}", json)
