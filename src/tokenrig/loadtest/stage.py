"""One stretch of load, from opening its connections to its tally: a level, or its warm-up."""

import asyncio
import contextlib
import gc
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.dialer import Dialer
from tokenrig.loadtest.measurement import Yardstick
from tokenrig.loadtest.refusals import Trial
from tokenrig.loadtest.sender import Sender
from tokenrig.loadtest.spool import temporary_spool
from tokenrig.loadtest.tally import Tally
from tokenrig.loadtest.vitals import Vitals

T = TypeVar("T")


class Load(Protocol):
    """Decides when requests are sent."""

    async def prepare(self, sender: Sender) -> None: ...

    async def drive(self, sender: Sender) -> None: ...


@dataclass(frozen=True)
class Stage:
    tally: Tally
    vitals: Vitals
    peak_in_flight: int
    # Why the tester could not go on.
    error: str | None


async def perform(
    load: Load, dialer: Dialer, trial: Trial, yardstick: Yardstick, stop: asyncio.Event
) -> Stage:
    vitals, tally, error = Vitals(), Tally(yardstick), None

    async def send(sender: Sender) -> None:
        gc.collect(1)
        await load.prepare(sender)
        with vitals:
            await load.drive(sender)

    with temporary_spool() as spool:
        with contextlib.closing(Sender(dialer, trial, spool.add)) as sender:
            try:
                await unless_stopped(send(sender), stop)
            except* TokenrigError as errors:
                error = str(errors.exceptions[0])
        # Lets the closed connections really close, so that the server stops work on them.
        await asyncio.sleep(0)
        for exchange in spool:
            tally.add(exchange)
    return Stage(tally, vitals, sender.peak_in_flight, error)


async def unless_stopped(work: Coroutine[Any, Any, T], stop: asyncio.Event) -> T | None:
    """Cancels the work when `stop` is set, and waits for it to tidy up."""
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait((working, stopping), return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        working.cancel()
        await asyncio.wait((working,))
    return None if working.cancelled() else working.result()
