"""One replica of a model: a worker that is restarted, with back-off, whenever it is lost."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from tokenrig.backends.engine_info import Activity, EngineInfo
from tokenrig.core.errors import TokenrigError
from tokenrig.engines.engine import Launch
from tokenrig.engines.local.engine import LocalEngine
from tokenrig.engines.replicas.routing import CHARACTERS_A_TOKEN, Prefixes, pause_s

log = logging.getLogger("tokenrig")

Start = Callable[[Launch], Awaitable[LocalEngine]]

# The back-off is reset once a worker has lasted this long.
_STEADY_S = 60


@dataclass
class Tally:
    """One replica's counters, since its model was loaded."""

    serving: bool = False
    # Sequences that it has been given and has not finished.
    load: int = 0
    requests: int = 0
    losses: int = 0
    # Requests that went on to another worker when this one's was lost.
    moved: int = 0


class Replica:
    """Starts at once. `changed` is called when a worker starts, fails to, or is lost."""

    def __init__(
        self,
        launch: Launch,
        start: Start,
        changed: Callable[[], None],
    ) -> None:
        self.tally = Tally()
        # None unless it is serving.
        self.worker: LocalEngine | None = None
        # What its latest worker reported.
        self.info: EngineInfo | None = None
        # Why its latest start failed, until one succeeds.
        self.failure: Exception | None = None
        self.prefixes = Prefixes(0)
        self.turn = 0
        self._launch = replace(launch, on_lost=self._lose)
        self._start = start
        self._changed = changed
        # The counters of its earlier workers.
        self._past = Activity()
        self._lost = asyncio.Event()
        self._wanted = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None
        self._task = asyncio.create_task(self._keep())

    @property
    def activity(self) -> Activity:
        now = self.worker.activity if self.worker else None
        return total([self._past, now or Activity()])

    def hurry(self) -> None:
        """Skips the rest of the back-off, unless the last start failed."""
        if self.failure is None:
            self._wanted.set()

    async def close(self) -> None:
        self._task.cancel()
        self._retire()
        await asyncio.wait([self._task])
        if self._closing is not None:
            await self._closing

    async def _keep(self) -> None:
        clock, failures = asyncio.get_running_loop().time, 0
        while True:
            if await self._fill():
                began = clock()
                await self._lost.wait()
                if clock() - began >= _STEADY_S:
                    failures = 0
                # The old worker must be gone first, since the new one takes its memory, and on Ray
                # its CPUs.
                assert self._closing is not None
                await asyncio.shield(self._closing)
            # Only a loss is worth trying again at once.
            failures = max(failures + 1, 2 if self.failure else 1)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s(failures)):
                    await self._wanted.wait()

    async def _fill(self) -> bool:
        self._lost.clear()
        try:
            worker = self.worker = await self._start(self._launch)
        except Exception as error:
            if self.info is not None or self.failure is not None:
                log.error("%s could not be started. %s", self._launch.name, cause_of(error))
            self.failure = error
        else:
            self.info, self.failure, self.tally.serving = worker.info, None, True
            self.prefixes = Prefixes(CHARACTERS_A_TOKEN * (worker.info.cache_tokens or 0))
        self._wanted.clear()
        self._changed()
        return self.failure is None

    def _lose(self, cause: str) -> None:
        log.error("%s", cause)
        self.tally.losses += 1
        self._retire()
        self._lost.set()
        self._changed()

    def _retire(self) -> None:
        if self.worker is not None:
            self._past = self.activity._replace(running=0, waiting=0, cached_tokens=0)
            self._closing = asyncio.create_task(self.worker.close())
            self.worker, self.tally.serving = None, False


def total(activities: list[Activity]) -> Activity:
    return Activity(*map(sum, zip(*activities, strict=True)))


def cause_of(error: Exception) -> str:
    return error.message if isinstance(error, TokenrigError) else repr(error)
