"""Keeps up with whether users exist and runs are waiting, at the cost of one `stat` a request."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

from tokenrig.core.errors import TokenrigError, Unavailable
from tokenrig.store.store_probe import StoreProbe, StoreStatus, users_signal

log = logging.getLogger("tokenrig")

# For changes from another machine, which leave no signal here.
_EVERY_S = 3
# A look that fails in passing, as when files run out under load, must not close the server.
_TRUSTED_S = 30


class StoreWatch:
    def __init__(self, home: Path) -> None:
        self._store_probe, self._signal = StoreProbe(home), users_signal(home)
        self._looking = asyncio.Lock()
        self._store_status, self._glanced_at = StoreStatus(), 0.0
        self._failure: str | None = None
        # The signal's, from before the last look. None until there has been one.
        self._stamp: tuple[int, ...] | None = None

    async def current(self) -> StoreStatus:
        """Raises if the database can't be read."""
        if self._stamp != self._read_stamp():
            async with self._looking:
                if self._stamp != self._read_stamp():
                    await self._look()
        if self._failure is not None:
            raise Unavailable(self._failure, code="database_unavailable")
        return self._store_status

    async def follow(self, seen: Callable[[StoreStatus], None]) -> None:
        """Until it is cancelled."""
        try:
            while True:
                async with self._looking:
                    await self._look()
                if self._failure is None:
                    seen(self._store_status)
                await asyncio.sleep(_EVERY_S)
        finally:
            self._store_probe.close()

    async def _look(self) -> None:
        stamp = self._read_stamp()
        try:
            self._store_status = await asyncio.to_thread(self._store_probe.look)
            self._glanced_at, self._failure = time.monotonic(), None
        except Exception as error:
            cause = error.message if isinstance(error, TokenrigError) else type(error).__name__
            failure = f"The server can't tell whether it has users, so only keys open it. {cause}"
            if stamp != self._stamp or time.monotonic() - self._glanced_at > _TRUSTED_S:
                if self._failure is None:
                    log.error("%s", failure)
                self._failure = failure
        self._stamp = stamp

    def _read_stamp(self) -> tuple[int, ...]:
        try:
            found = self._signal.stat()
        except OSError:
            return ()
        return found.st_ino, found.st_mtime_ns
