"""One model's download and conversion, ahead of its first request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import TokenrigError
from tokenrig.engines.prepare import Purpose, run_in_child
from tokenrig.engines.registry import candidates, first_to_succeed
from tokenrig.models.progress import Progress

log = logging.getLogger("tokenrig.pulls")

# It is told whether the files are of a newer revision than before.
Keep = Callable[[bool], Awaitable[None]]


class Pull:
    """Starts at once. `keep` is called when the files are ready for an engine."""

    def __init__(self, name: str, settings: ModelSettings, keep: Keep, *, update: bool) -> None:
        self.name = name
        self.purpose: Purpose = "update" if update else "pull"
        self.updated = False
        self.settings = settings
        self.progress = Progress()
        self.status: Literal["running", "completed", "failed", "cancelled"] = "running"
        self.error: TokenrigError | None = None
        # Settings that no installed engine takes are refused before anything starts.
        candidates(name, settings)
        self._task = asyncio.create_task(self._run(keep))

    def cancel(self) -> None:
        # Only once: a second cancellation would cut the cleaning up short.
        if self.status == "running":
            self.status = "cancelled"
            self._task.cancel()

    async def ended(self) -> None:
        await asyncio.wait([self._task])

    async def _run(self, keep: Keep) -> None:
        try:
            prepared = await first_to_succeed(
                self.name,
                self.settings,
                lambda choice: run_in_child(choice, self._advance, self.purpose),
            )
            self.updated = prepared.updated
            await keep(self.updated)
        except TokenrigError as error:
            self.status, self.error = "failed", error
            log.warning("%s could not be pulled. %s", self.name, error.message)
        except Exception as error:
            log.exception("Pulling %s failed unexpectedly.", self.name)
            self.status, self.error = "failed", TokenrigError(f"It failed unexpectedly: {error!r}")
        else:
            self.status = "completed"
            log.info("%s: %s", self.name, "updated" if self.updated else "pulled")

    def _advance(self, progress: Progress) -> None:
        if progress.waiting:
            log.info("%s", progress.title(self.name))
        self.progress = progress
