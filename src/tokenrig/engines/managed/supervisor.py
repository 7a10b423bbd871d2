"""Keeps a program running: starts it again when it is lost, and in the end gives up."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from tokenrig.config.settings import seconds
from tokenrig.core.errors import TokenrigError, Unavailable
from tokenrig.engines.managed.client import Client
from tokenrig.engines.managed.program_process import ProcessSpec, ProgramProcess

log = logging.getLogger("tokenrig")

T = TypeVar("T")

# The wait before each restart in a row. The failure after the last is final.
BACKOFF_S: tuple[float, ...] = (0.5, 2, 8)
# A process that has lasted this long resets the count of failures.
STEADY_S = 60.0
GRACE_S = 5.0


class Supervisor:
    def __init__(self, spec: ProcessSpec, on_lost: Callable[[str], None]) -> None:
        self._spec = spec
        self._on_lost = on_lost
        self._process: ProgramProcess | None = None
        # Set while the process takes requests, and for good once there is a `_refusal`.
        self._settled = asyncio.Event()
        self._refusal: str | None = None
        self._last_failure = ""
        self._watcher: asyncio.Task[None] | None = None

    def resident_bytes(self) -> int:
        return 0 if self._process is None else self._process.resident_bytes()

    def watch(self) -> None:
        """Starts taking requests, and restarting the process when it is lost."""
        self._settled.set()
        self._watcher = asyncio.create_task(self._watch())

    @contextlib.asynccontextmanager
    async def using(self, *, computing: bool = False) -> AsyncIterator[ProgramProcess]:
        """Waits out a restart, for at most `start_timeout`."""
        try:
            async with asyncio.timeout(seconds(self._spec.settings.start_timeout)):
                while not self._settled.is_set():
                    await self._settled.wait()
        except TimeoutError:
            waited = f"{self._spec.model} is still being restarted. Try again shortly."
            raise Unavailable(f"{waited} {self._last_failure}") from None
        if self._refusal is not None:
            raise Unavailable(self._refusal)
        assert self._process is not None
        async with (process := self._process).in_use(computing=computing):
            yield process

    async def ask(self, question: Callable[[Client], Awaitable[T]]) -> T:
        """Asks what is harmless to repeat. If the process dies, the next one is asked."""
        process: ProgramProcess | None = None
        try:
            async with self.using() as process:
                return await question(process.client)
        except Unavailable:
            if process is None or process.failure is None:
                raise
        async with self.using() as process:
            return await question(process.client)

    async def close(self) -> None:
        cause = Unavailable(f"{self._spec.model} was unloaded.")
        self._refuse(cause.message)
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        if self._process is not None:
            await self._process.close(cause, GRACE_S)

    async def start(self) -> ProgramProcess:
        process = self._process = ProgramProcess(self._spec)
        try:
            await process.started()
        except TokenrigError as error:
            await process.close(error, GRACE_S)
            raise
        return process

    async def _watch(self) -> None:
        failures = 0
        while True:
            assert self._process is not None
            began = time.monotonic()
            await self._process.lost()
            self._settled.clear()
            error = await self._process.cause_of_loss()
            await self._process.close(error, GRACE_S)
            if time.monotonic() - began >= STEADY_S:
                failures = 0
            for pause in BACKOFF_S[failures:]:
                failures, self._last_failure = failures + 1, error.message
                log.error("Starting %s again in %g s.", self._spec.title, pause)
                await asyncio.sleep(pause)
                try:
                    await self.start()
                    break
                except TokenrigError as failed:
                    error = failed
                except OSError as failed:
                    error = Unavailable(f"It could not be started: {failed.strerror}.")
                    log.error("%s: %s", self._spec.model, error.message)
            else:
                self._give_up(failures + 1, error)
                return
            log.info("%s: %s is back", self._spec.model, self._spec.settings.engine)
            self._settled.set()

    def _give_up(self, failures: int, error: TokenrigError) -> None:
        message = (
            f"{self._spec.model} failed {failures} times in a row, and was unloaded. "
            f"The next request loads it again. {error.message}"
        )
        self._refuse(message)
        self._on_lost(message)

    def _refuse(self, message: str) -> None:
        self._refusal = self._refusal or message
        self._settled.set()
