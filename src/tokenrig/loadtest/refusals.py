"""What to do when the server says no: wait, or give up on a run that can't work."""

import asyncio
import math
import time
from email.utils import parsedate_to_datetime

from tokenrig.loadtest.exchange import Exchange

# Without it, a timed level would spin on a server that has gone.
_RECONNECT_PAUSE_S = 0.1
_NOT_NOW = (408, 409, 425, 429)
# These may be about one request alone.
_BAD_REQUEST = (400, 413, 422)
_BAD_REQUESTS_BORNE = 3


def pause_after(exchange: Exchange) -> float:
    """Seconds for a user to wait before its next request."""
    if exchange.fault and exchange.fault.cause in ("connect", "tls", "client_resources"):
        return _RECONNECT_PAUSE_S
    if exchange.status != 429:
        return 0
    if (milliseconds := _number(exchange.header("retry-after-ms"))) is not None:
        return milliseconds / 1000
    asked = exchange.header("retry-after")
    if (seconds := _number(asked)) is not None:
        return seconds
    try:
        return max(0, parsedate_to_datetime(asked).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


class Trial:
    """Tells a wrong URL, key or model from a server under strain.

    A run is hopeless when it is refused for a lasting reason before any request was accepted.
    Refusals come faster than answers, so the verdict waits for the requests still under way.
    """

    def __init__(self) -> None:
        # What showed the run to be hopeless.
        self.refusal: Exchange | None = None
        self._suspect: Exchange | None = None
        self._bad_requests = 0
        self._under_way = 0
        self._decided = asyncio.Event()

    async def may_go_on(self) -> bool:
        if self._suspect is not None:
            await self._decided.wait()
        return self.refusal is None

    def began(self) -> None:
        self._under_way += 1

    def ended(self, exchange: Exchange) -> None:
        self._under_way -= 1
        if self._decided.is_set():
            return
        if exchange.accepted:
            self._decided.set()
            return
        if self._suspect is None and self._is_lasting(exchange):
            self._suspect = exchange
        if self._suspect is not None and not self._under_way:
            self.refusal = self._suspect
            self._decided.set()

    def _is_lasting(self, exchange: Exchange) -> bool:
        if exchange.status is None:
            cause = exchange.fault.cause if exchange.fault else None
            return cause in ("connect", "tls", "malformed_reply")
        if exchange.status in _BAD_REQUEST:
            self._bad_requests += 1
            return self._bad_requests >= _BAD_REQUESTS_BORNE
        return exchange.status < 500 and exchange.status not in _NOT_NOW
