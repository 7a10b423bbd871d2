"""What a sender does about refusals: wait, or report that the run cannot work."""

import asyncio
import re
import time
from collections.abc import Callable

from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.recording.reply_reader import Failed, Reply, refusal
from tokenrig.loadtest.rows import Endpoint
from tokenrig.loadtest.sender.messages import Accepted, LastingRefusal
from tokenrig.protocol.retry_after import parse_retry_after

# Without a pause, a timed level would spin if the server is down, or sends a 429 with no
# Retry-After.
_USUAL_PAUSE_S = 0.1
_NOT_NOW = (408, 409, 425, 429)
_BAD_REQUEST = (400, 413, 422)
# Each failure adds a weight, and a total of `_PROOF` shows that the run cannot work. That takes
# one, three or twenty-five failures, by their kind.
_PROOF, _MAY_BE_ONE_REQUEST, _MAY_BE_OVERLOAD = 75, 25, 3
_NO_CONNECTION = ("connect", "tls", "proxy")
# Errors that no retry fixes, which some servers send with status 200 or 500.
_LASTING_ERROR = re.compile(
    r"model.{0,200}(not found|not exist)|(unknown|invalid|no such) model|api.key|unauthori", re.I
)
_SHORT_REPLY_BYTES = 4096


def pause_after(exchange: Exchange) -> float:
    """Seconds for a user to wait before its next request."""
    if exchange.fault and exchange.fault.cause in (*_NO_CONNECTION, "client_resources"):
        return _USUAL_PAUSE_S
    if exchange.status != 429:
        return 0
    asked = parse_retry_after(exchange.header, time.time())
    return _USUAL_PAUSE_S if asked is None else asked


class RefusalCheck:
    """Distinguishes a wrong URL, key or model from an overloaded server.

    It sends a `LastingRefusal` if requests are refused for good before any was accepted.
    Refusals come faster than answers, so it first waits for the requests still in flight. The
    runner decides whether to stop, since another sender's request may have been accepted.
    """

    def __init__(
        self,
        tell: Callable[[Accepted | LastingRefusal], None],
        *,
        passed: bool,
        endpoint: Endpoint = "chat",
    ) -> None:
        self._endpoint = endpoint
        self._tell = tell
        self._passed = passed
        self._doubted = False
        self._suspect: Failed | None = None
        self._suspicion = 0
        self._awaited: set[int] = set()
        self._cleared = asyncio.Event()

    async def hold(self) -> None:
        """After a lasting refusal, waits until some request is accepted, which may never happen."""
        if self._suspect is not None:
            await self._cleared.wait()

    def clear(self) -> None:
        self._passed = True
        self._cleared.set()

    def began(self, number: int) -> None:
        # An open loop keeps sending, so requests that begin after the suspect failure aren't
        # awaited.
        if not self._passed and self._suspect is None:
            self._awaited.add(number)

    def ended(self, number: int, exchange: Exchange) -> None:
        if self._passed:
            return
        self._awaited.discard(number)
        failure = refusal(exchange) or _disguised_refusal(exchange, self._endpoint)
        if failure is None:
            self.clear()
            self._tell(Accepted())
            return
        self._suspicion += _weight(failure, exchange.status)
        if self._suspect is None and self._suspicion >= _PROOF:
            self._suspect = failure
        if self._suspect is not None and not (self._awaited or self._doubted):
            self._doubted = True
            self._tell(LastingRefusal(self._suspect))


def _weight(failure: Failed, status: int | None) -> int:
    if failure.cause in (*_NO_CONNECTION, "compressed_reply"):
        return _PROOF
    if failure.cause in ("closed_early", "empty_reply"):
        return _MAY_BE_OVERLOAD
    if status is None or status in _NOT_NOW:
        return _PROOF * (failure.cause == "malformed_reply")
    if status in _BAD_REQUEST:
        return _MAY_BE_ONE_REQUEST
    return _PROOF * (status < 500 or bool(_LASTING_ERROR.search(failure.detail)))


def _disguised_refusal(exchange: Exchange, endpoint: Endpoint) -> Failed | None:
    """Detects a short reply with status 200 that is empty or holds a lasting error."""
    if exchange.fault or len(exchange.body) > _SHORT_REPLY_BYTES:
        return None
    reply = Reply(exchange, "embeddings" if b'"embedding"' in exchange.body else endpoint)
    failure = None if reply.times else reply.failure
    if failure and (failure.cause == "empty_reply" or _LASTING_ERROR.search(failure.detail)):
        return failure
    return None
