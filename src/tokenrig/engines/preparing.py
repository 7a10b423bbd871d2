"""Runs `prepare` in a process of its own, which can be interrupted and keeps no memory."""

import asyncio
import logging
import os

import msgspec

from tokenrig.cluster.channel import FrameReader
from tokenrig.cluster.child import Child
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, Unavailable
from tokenrig.models.files import ModelFiles
from tokenrig.models.leftovers import sweep
from tokenrig.models.progress import Progress, Report, by_quarters

log = logging.getLogger("tokenrig")


class Order(msgspec.Struct):
    settings: ModelSettings
    reporting: bool


class Prepared(msgspec.Struct):
    files: ModelFiles | None = None
    failure: Failure | None = None
    progress: Progress | None = None


async def prepare_in_child(settings: ModelSettings, report: Report = None) -> ModelFiles:
    if report is None and log.isEnabledFor(logging.INFO) and not os.isatty(2):
        # The child's own lines would not be in the log's format.
        report = by_quarters(log.info, settings.source)
    results: list[Prepared] = []

    def receive(message: Prepared) -> None:
        if message.progress is None:
            results.append(message)
        elif report is not None:
            report(message.progress)

    reader = FrameReader[Prepared](Prepared)
    child = Child("tokenrig.engines.prepare:run", reader, receive, os.environ)
    try:
        await child.connect()
        child.send(Order(settings, report is not None))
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
            return result.files
    raise Unavailable(f"The process that fetches and converts {settings.source} {how}.")
