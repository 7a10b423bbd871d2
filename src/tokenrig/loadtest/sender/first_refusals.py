"""Watches a run's first requests for refusals that a change to their form could fix."""

import asyncio
import contextlib
from collections.abc import Callable
from time import monotonic_ns

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import SECOND, Exchange, Sent
from tokenrig.loadtest.recording.reply_reader import Failed, Reply
from tokenrig.loadtest.sender.messages import Refused, Setup, Underway
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.sse import EventDecoder, EventTooLarge
from tokenrig.protocol.upstream.failures import TOO_LONG, quotes_request, read_error
from tokenrig.protocol.upstream.refusal_fixes import LIMIT_OUT_OF_RANGE

_SHORT_REPLY_BYTES = 2**14
# With fewer refusals than this, individual requests may be at fault, so users keep sending.
_ENOUGH_REFUSALS = 3
# A request that is still unanswered this long after a refusal is assumed to have been accepted.
_LONGEST_HOLD = 10 * SECOND


def spelling_refusal(exchange: Exchange, reply: Reply, secrets: Secrets) -> TokenrigError | None:
    """The server's refusal, if the same request in another form might be accepted."""
    if reply.failure is None or reply.times:
        return None
    if exchange.status in (400, 422):
        error = read_error(exchange.status, exchange.body, secrets)
    elif reply.failure.cause == "stream_error":
        error = read_error(None, _error_event(exchange.body), secrets)
    else:
        return None
    of_size = not quotes_request(error.message) and LIMIT_OUT_OF_RANGE.match(error.message)
    return error if error.status in (400, 422) and error.code != TOO_LONG and not of_size else None


def _error_event(body: bytes) -> bytes:
    with contextlib.suppress(EventTooLarge):
        events = EventDecoder().feed(body + b"\n\n")
        return next((event for event in reversed([*events]) if b'"error"' in event), body)
    return body


class FirstRequests:
    """Holds back refused requests from the spool until it is known whether the stage restarts.

    Refusals come faster than answers, so it waits for the requests that were sent along with the
    first refused ones. If all were refused it reports that, and the run decides for all senders.
    """

    def __init__(
        self,
        setup: Setup,
        tell: Callable[[Refused | Underway], None],
        keep: Callable[[Sent], None],
        *,
        active: bool,
    ) -> None:
        self._setup, self._tell, self._keep = setup, tell, keep
        self._active = active
        self._told = self._discarded = False
        self._held: list[Sent] = []
        self._awaited: set[int] = set()
        self._refusals: list[Failed] = []
        self._released = asyncio.Event()

    async def pause(self, *, scheduled: bool) -> None:
        """Called before each request. It waits while the run may be about to restart the stage.

        An open loop keeps to its schedule for as long as the stage may still go on.
        """
        if self._told or (len(self._refusals) >= _ENOUGH_REFUSALS and not scheduled):
            await self._released.wait()

    def began(self, number: int) -> None:
        if self._active and len(self._refusals) < _ENOUGH_REFUSALS:
            self._awaited.add(number)

    def ended(self, sent: Sent) -> bool:
        """Takes a finished request, and returns whether it may have been refused for its form."""
        if not self._active:
            self._keep(sent)
            return False
        self._awaited.discard(sent.number)
        failure = self._refusal(sent.exchange)
        # A quota may refuse most of a burst before the server has read any of it.
        if not (failure or self._told or sent.exchange.status == 429):
            self._held.insert(0, sent)
            self.release()
            return False
        self._held.append(sent)
        self._refusals += [failure] if failure else []
        if len(self._refusals) >= _ENOUGH_REFUSALS:
            self.settle()
        return failure is not None

    def settle(self) -> None:
        """Decides from the requests seen so far, since the next may not come for a long time."""
        if self._told or not self._held:
            return
        if not self._refusals or monotonic_ns() - self._held[0].exchange.ended > _LONGEST_HOLD:
            self.release()
        elif not self._awaited:
            self._told = True
            self._tell(Refused(self._refusals[0]))

    async def finish(self) -> None:
        """Called after the last request, to wait for the run's decision if one is pending."""
        self.settle()
        if self._told:
            await self._released.wait()

    def release(self) -> None:
        """Lets the stage go on, and records the requests that were held back."""
        if not self._active or self._discarded:
            return
        self._active = False
        self._released.set()
        if self._held:
            self._tell(Underway())
        for sent in self._held:
            self._keep(sent)
        self._held = []

    def discard(self) -> None:
        self._discarded = self._told = True

    def _refusal(self, exchange: Exchange) -> Failed | None:
        # Reading a long reply would hold the sender up.
        if exchange.accepted and len(exchange.body) > _SHORT_REPLY_BYTES:
            return None
        reply = Reply(exchange, self._setup.endpoint)
        return reply.failure if spelling_refusal(exchange, reply, self._setup.secrets) else None
