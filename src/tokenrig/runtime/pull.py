"""One model's download and conversion, ahead of its first request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import TokenrigError
from tokenrig.engines.preparing import prepare_in_child
from tokenrig.engines.registry import candidates, first_to_succeed
from tokenrig.models.progress import Progress

log = logging.getLogger("tokenrig.pulls")

Keep = Callable[[], Awaitable[None]]


class Pull:
    """Starts at once. `keep` is called when the files are ready for an engine."""

    def __init__(self, name: str, settings: ModelSettings, keep: Keep) -> None:
        self.name = name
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
            await first_to_succeed(
                self.name, self.settings, lambda choice: prepare_in_child(choice, self._advance)
            )
            await keep()
        except TokenrigError as error:
            self.status, self.error = "failed", error
            log.warning("%s could not be pulled. %s", self.name, error.message)
        except Exception as error:
            log.exception("Pulling %s failed unexpectedly.", self.name)
            self.status, self.error = "failed", TokenrigError(f"It failed unexpectedly: {error!r}")
        else:
            self.status = "completed"
            log.info("%s: pulled", self.name)

    def _advance(self, progress: Progress) -> None:
        self.progress = progress
