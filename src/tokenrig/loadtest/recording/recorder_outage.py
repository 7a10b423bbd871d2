"""Waits for a database that is away, where a run can't go on without it."""

import logging
import time
from collections.abc import Callable

from tokenrig.store.database import StoreAway

log = logging.getLogger("tokenrig")

_PAUSE_S = 0.2


class Outage:
    """The waits of one outage add up, however many steps meet it."""

    def __init__(self, patience_s: float = 0) -> None:
        self._patience_s = patience_s
        self._began: float | None = None

    def outlast(self, step: Callable[[], None]) -> None:
        """`step` may be done twice."""
        while True:
            try:
                step()
            except StoreAway as error:
                self.wait(error)
            else:
                self.end()
                return

    def wait(self, error: StoreAway) -> None:
        """A moment, or raises the error if it has lasted too long."""
        if self._began is None:
            self._began = time.monotonic()
            if self._patience_s:
                log.warning(
                    "The run waits up to %g s for its database. %s", self._patience_s, error
                )
        if time.monotonic() - self._began >= self._patience_s:
            raise error
        time.sleep(_PAUSE_S)

    def end(self) -> None:
        self._began = None
