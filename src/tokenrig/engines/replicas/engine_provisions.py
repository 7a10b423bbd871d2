"""What a model's replicas get once for all of them: its files, and room in memory."""

import asyncio

import msgspec

from tokenrig.config.settings import ModelSettings
from tokenrig.engines.engine import Launch
from tokenrig.models.files import ModelFiles


class Provisions:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._preparing: asyncio.Future[ModelFiles] | None = None
        self._claiming = asyncio.Lock()
        self._granted = 0

    async def prepare(self, settings: ModelSettings) -> ModelFiles:
        """Those that ask together share one download. A later one looks again, since files in the
        cache may be deleted at any time."""
        if self._preparing is None or self._preparing.done():
            self._preparing = asyncio.ensure_future(self._launch.prepare(settings))
            # Everyone who waited for it may have been lost by the time it fails.
            self._preparing.add_done_callback(lambda done: done.cancelled() or done.exception())
            return await asyncio.shield(self._preparing)
        return msgspec.structs.replace(await asyncio.shield(self._preparing), notes=())

    async def claim(self, size: int, *, on_gpu: bool = False) -> None:
        """Each will need what any one does, so a model that is too large is refused early. A lost
        worker's room is kept for the next."""
        async with self._claiming:
            if size > self._granted:
                await self._launch.claim(size * self._launch.settings.workers, on_gpu=on_gpu)
                self._granted = size

    async def close(self) -> None:
        if self._preparing is not None:
            self._preparing.cancel()
            await asyncio.wait([self._preparing])
