"""Keeps up with whether users exist and runs are waiting, at the cost of one `stat` a request."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

from tokenrig.core.errors import TokenrigError, Unavailable
from tokenrig.store.store_probe import StoreProbe, StoreStatus, users_signal

log = logging.getLogger("tokenrig")

# The database is also polled, because a change from another machine touches no file here.
_POLL_S = 3
# The last status is trusted for this long, so that a brief failure to read the database, as when
# file descriptors run out under load, doesn't lock users out.
_TRUSTED_S = 30


class StoreWatch:
    def __init__(self, home: Path) -> None:
        self._probe, self._signal = StoreProbe(home), users_signal(home)
        self._probing = asyncio.Lock()
        self._status, self._probed_at = StoreStatus(), 0.0
        self._failure: str | None = None
        # The signal file's stamp from before the last probe. None until the first probe.
        self._stamp: tuple[int, ...] | None = None

    async def current(self) -> StoreStatus:
        """Raises if the database can't be read."""
        if self._stamp != self._read_stamp():
            async with self._probing:
                if self._stamp != self._read_stamp():
                    await self._refresh()
        if self._failure is not None:
            raise Unavailable(self._failure, code="database_unavailable")
        return self._status

    async def follow(self, seen: Callable[[StoreStatus], None]) -> None:
        """Polls the database until it is cancelled, and passes each status to `seen`."""
        try:
            while True:
                async with self._probing:
                    await self._refresh()
                if self._failure is None:
                    seen(self._status)
                await asyncio.sleep(_POLL_S)
        finally:
            self._probe.close()

    async def _refresh(self) -> None:
        stamp = self._read_stamp()
        try:
            self._status = await asyncio.to_thread(self._probe.look)
            self._probed_at, self._failure = time.monotonic(), None
        except Exception as error:
            cause = error.message if isinstance(error, TokenrigError) else type(error).__name__
            failure = f"The server can't tell whether it has users, so only keys open it. {cause}"
            if stamp != self._stamp or time.monotonic() - self._probed_at > _TRUSTED_S:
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
