"""Spools ended requests a few at a time. Many end together, just as new replies begin."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic_ns

from msgspec.structs import replace

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import SECOND, Sent
from tokenrig.protocol.secrets import Secrets

_PAUSE_S = 0.002
# Each time, it writes this many, or this part of those that wait.
_FEWEST = 4
_SHARE = 64
# The most that a kill may lose, besides the requests in flight.
_LONGEST_WAIT = SECOND // 2


class Outbox:
    def __init__(self, keep: Callable[[Sent], None], secrets: Secrets) -> None:
        self._keep, self._secrets = keep, secrets
        self._waiting: deque[Sent] = deque()
        self._filled = asyncio.Event()

    def put(self, sent: Sent) -> None:
        self._waiting.append(sent)
        self._filled.set()

    async def keep_writing(self) -> None:
        """Ends only with the spool's error."""
        waiting = self._waiting
        while await self._filled.wait():
            await asyncio.sleep(_PAUSE_S)
            left = max(_FEWEST, len(waiting) // _SHARE)
            overdue = monotonic_ns() - _LONGEST_WAIT
            while waiting and (left > 0 or waiting[0].exchange.ended < overdue):
                self._write_one()
                left -= 1
            if not waiting:
                self._filled.clear()

    def flush(self) -> None:
        """After an error the spool starts a new file, so it goes on while that gets anywhere."""
        failure, left = None, None
        while self._waiting:
            try:
                self._write_one()
            except TokenrigError as error:
                if left == len(self._waiting):
                    raise
                failure, left = error, len(self._waiting)
        if failure:
            raise failure

    def _write_one(self) -> None:
        sent, secrets = self._waiting[0], self._secrets
        body, exchange = secrets.hide_in_request(sent.body), sent.exchange.without(secrets)
        self._keep(replace(sent, body=body, exchange=exchange))
        self._waiting.popleft()
