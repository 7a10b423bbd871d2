"""Runs `prepare` in a process of its own, which can be interrupted and keeps no memory."""

import asyncio
import logging
import os
from typing import Literal

import msgspec

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, Unavailable
from tokenrig.models import conversions_in_use
from tokenrig.models.files import ModelFiles
from tokenrig.models.leftovers import sweep
from tokenrig.models.progress import Progress, Report, by_quarters
from tokenrig.process.channel import FrameReader
from tokenrig.process.child import Child

log = logging.getLogger("tokenrig")

# A pull also checks that the model would load. An update is a pull of the newest revision.
Purpose = Literal["load", "pull", "update"]


class Order(msgspec.Struct):
    settings: ModelSettings
    reporting: bool
    purpose: Purpose = "load"


class Prepared(msgspec.Struct):
    files: ModelFiles | None = None
    failure: Failure | None = None
    progress: Progress | None = None
    # Whether an update found a newer revision.
    updated: bool = False


async def prepare_in_child(settings: ModelSettings, report: Report = None) -> ModelFiles:
    if report is None and log.isEnabledFor(logging.INFO) and not os.isatty(2):
        # The child's own lines would not be in the log's format.
        report = by_quarters(log.info, settings.source)
    while True:
        files = (await run_in_child(settings, report, "load")).files
        assert files is not None
        conversions = conversions_in_use.conversions_in(files)
        # A replica or a managed program that restarts opens them again, at any later time.
        model = (settings.source, settings.engine, settings.weights)
        await asyncio.to_thread(conversions_in_use.hold, model, conversions)
        # Since the child's end nobody has held them, and they may have been pruned.
        if all(path.exists() for path in conversions):
            return files


async def run_in_child(settings: ModelSettings, report: Report, purpose: Purpose) -> Prepared:
    """Returns a result that has `files`, or raises the child's error."""
    results: list[Prepared] = []

    def receive(message: Prepared) -> None:
        if message.progress is None:
            results.append(message)
        elif report is not None:
            report(message.progress)

    reader = FrameReader[Prepared](Prepared)
    child = Child("tokenrig.engines.prepare_process:run", reader, receive, os.environ)
    try:
        await child.connect()
        child.send(Order(settings, report is not None, purpose))
        how = await child.ended()
    finally:
        await child.close(grace_s=2)
        if not results:
            # It may have been killed before it could clean up.
            await asyncio.to_thread(sweep)
    for result in results:
        if result.failure is not None:
            raise result.failure.to_error()
        if result.files is not None:
            return result
    raise Unavailable(f"The process that fetches and converts {settings.source} {how}.")
