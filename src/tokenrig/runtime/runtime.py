"""The one owner of what is loaded."""

import asyncio
import logging

from tokenrig.config.machine import usable_cores
from tokenrig.config.settings import Settings
from tokenrig.core.errors import Overloaded, TokenrigError, Unavailable
from tokenrig.core.requests import Generation
from tokenrig.engines.engine import Engine, EventStream
from tokenrig.engines.registry import start_engine
from tokenrig.runtime.catalogue import Catalogue

log = logging.getLogger("tokenrig")

_CLOSING = "The server is shutting down."


class Runtime:
    """Methods take a model's configured name, as `catalogue.resolve` gives it."""

    def __init__(self, settings: Settings) -> None:
        self.catalogue = Catalogue(settings.models)
        self._most_waiting = settings.limits.waiting_requests
        self._threads = max(1, usable_cores() // max(1, len(settings.models)))
        self._engines: dict[str, Engine] = {}
        self._loads: dict[str, asyncio.Task[Engine]] = {}
        self._awaiting_load = dict.fromkeys(settings.models, 0)
        self._requested: set[str] = set()
        self._closed = False

    def loaded(self, name: str) -> Engine | None:
        engine = self._engines.get(name)
        return engine if engine is not None and engine.alive else None

    async def load(self, name: str) -> Engine:
        """Loads once, however many ask together, and goes on if they stop waiting."""
        if self._closed:
            raise Unavailable(_CLOSING)
        if engine := self.loaded(name):
            return engine
        if name not in self._loads:
            load = self._loads[name] = asyncio.create_task(self._start(name))
            # Marks a failure as seen, in case nobody is left waiting.
            load.add_done_callback(lambda task: task.cancelled() or task.exception())
        load = self._loads[name]
        await asyncio.wait([load])
        if load.cancelled():
            raise Unavailable(_CLOSING)
        return load.result()

    async def engine(self, name: str) -> Engine:
        """`load` for a client, whose request is not at fault if the model is."""
        self._awaiting_load[name] += 1
        self._requested.add(name)
        try:
            return await self.load(name)
        except TokenrigError as error:
            raise Unavailable(f"{name} could not be loaded. {error.message}") from error
        finally:
            self._awaiting_load[name] -= 1

    async def generate(self, name: str, request: Generation) -> EventStream:
        engine = self.loaded(name)
        present = self._awaiting_load[name] + (engine.in_flight if engine else 0)
        if present >= self.catalogue.models[name].slots + self._most_waiting:
            raise Overloaded(
                f"{name} is busy and its queue of {self._most_waiting} is full. Try again "
                "shortly, or raise waiting_requests under [limits]."
            )
        return await (engine or await self.engine(name)).generate(request)

    async def close(self) -> None:
        self._closed = True
        loads = list(self._loads.values())
        for load in loads:
            load.cancel()
        await asyncio.gather(*loads, return_exceptions=True)
        await asyncio.gather(*(engine.close() for engine in self._engines.values()))
        self._engines.clear()

    async def _start(self, name: str) -> Engine:
        try:
            if lost := self._engines.pop(name, None):
                await lost.close()
            settings = self.catalogue.models[name]
            engine = self._engines[name] = await start_engine(name, settings, self._threads)
            return engine
        except TokenrigError as error:
            # A client may be gone by now, and it isn't the one who can mend this.
            if name in self._requested:
                log.error("%s could not be loaded. %s", name, error.message)
            raise
        finally:
            del self._loads[name]
