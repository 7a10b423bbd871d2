"""Sends one request on any free connection. The caller decides when.

This also reports the requests in flight, and echoes one reply at a time for live display.
"""

import asyncio
import re
from collections.abc import Callable
from time import monotonic_ns

from tokenrig.loadtest.exchange import MS, Exchange, Fault, Sent
from tokenrig.loadtest.sender.connection import Connection
from tokenrig.loadtest.sender.dialer import Pool
from tokenrig.loadtest.sender.first_refusals import FirstRequests
from tokenrig.loadtest.sender.messages import Echo, Pending, Prepare, SenderProgress, Setup
from tokenrig.loadtest.sender.refusals import RefusalCheck
from tokenrig.loadtest.sender.token_budget import TokenBudget
from tokenrig.loadtest.workload.conversation import Conversation

# Matches the first real token. Headers, comments and a chunk with only a role don't count, since
# even a queued request gets them at once.
_TOKEN = re.compile(
    rb'"(?:content|text|thinking|reasoning\w*)"\s*:\s*(?:"[^"]|\[\s*[^\]\s])'
    rb'|"tool_calls"\s*:\s*\[|"type"\s*:\s*"tool_use"'
)
# A stream of the Responses API opens by repeating the request's tools and instructions, twice.
_TOKEN_OF_RESPONSE = re.compile(rb'"delta"\s*:\s*"[^"]|"call_id"\s*:\s*"')
_LONGEST_OPENING_BYTES = 2**16
_LONGEST_SILENCE_BYTES = 2048

# The echoed reply is polled at this interval, so that echoing adds no work to each read.
_LOOK_S = 0.04


def pending(in_flight: dict[int, tuple[int, Connection]]) -> list[Pending]:
    """`in_flight` maps each request's number to its start time and its connection."""
    now = monotonic_ns()
    return [
        Pending(number, (now - start) / MS, _is_silent(connection))
        for number, (start, connection) in in_flight.items()
    ]


def _is_silent(connection: Connection) -> bool:
    if connection.received_bytes >= _LONGEST_OPENING_BYTES:
        return False
    if b"response.created" in connection.received(0, 64):
        return _TOKEN_OF_RESPONSE.search(connection.received(0)) is None
    short = connection.received_bytes < _LONGEST_SILENCE_BYTES
    return short and _TOKEN.search(connection.received(0)) is None


class Echoer:
    def __init__(self, tell: Callable[[Echo], None]) -> None:
        self._tell = tell
        self._watched: Connection | None = None
        self._told = 0

    def began(self, connection: Connection) -> None:
        if self._watched is None:
            self._watched, self._told = connection, 0
            self._look(connection)

    def ended(self, connection: Connection, exchange: Exchange) -> None:
        if connection is self._watched:
            self._watched = None
            self._timer.cancel()
            self._tell(Echo(exchange.body[self._told :], last=True))

    def _look(self, connection: Connection) -> None:
        if data := connection.received(self._told):
            self._told += len(data)
            self._tell(Echo(data, last=False))
        self._timer = asyncio.get_running_loop().call_later(_LOOK_S, self._look, connection)


class Sender:
    """Every request that is written is passed to `opening`, even if its task is cancelled."""

    def __init__(
        self,
        setup: Setup,
        stage: Prepare,
        pool: Pool,
        trial: RefusalCheck,
        opening: FirstRequests,
        echoer: Echoer | None,
    ) -> None:
        self.pool = pool
        self.trial, self.opening = trial, opening
        self.budget = None if stage.tokens_left is None else TokenBudget(stage.tokens_left)
        self.started = self.rows_reached = 0
        self.paused_until = 0
        self._setup, self._stage, self._echoer = setup, stage, echoer
        self._numbers = stage.share.numbers()
        self._in_flight: dict[int, tuple[int, Connection]] = {}

    def pulse(self) -> SenderProgress:
        waiting = pending(self._in_flight) if self._stage.tell_pending else []
        return SenderProgress(self.started, len(self._in_flight), waiting)

    async def send(self, talk: Conversation, user: int, due: int | None = None) -> Exchange | None:
        """Returns None if the token budget is used up. `due` is an open loop's scheduled time."""
        await self.opening.pause(scheduled=due is not None)
        body, budget, asked = talk.body, self.budget, monotonic_ns()
        charged = budget.charge(body, talk.max_tokens) if budget else 0
        if charged is None:
            return None
        number = next(self._numbers)
        self.trial.began(number)
        self.opening.began(number)

        def record(exchange: Exchange) -> Exchange:
            setup, stage = self._setup, self._stage
            self.rows_reached = max(self.rows_reached, talk.index + 1)
            place = stage.level, stage.warmup, number, user, talk.turn
            sent = Sent(*place, setup.origin, due, asked, talk.max_tokens, body, exchange)
            refused = self.opening.ended(sent)
            if budget:
                budget.settle(charged, body, exchange, refused=refused)
            return exchange

        connection = await self.pool.take()
        self.started += 1
        if isinstance(connection, Fault):
            now = monotonic_ns()
            return record(Exchange(now, now, fault=connection))
        # An open loop has no lasting users, so whichever reply begins next is echoed.
        echoer = self._echoer if user == 0 or due is not None else None
        self._in_flight[number] = due or monotonic_ns(), connection
        try:
            ended = connection.send(
                b"%bContent-Length: %d\r\n\r\n%b" % (self._setup.post_head, len(body), body)
            )
            if echoer:
                echoer.began(connection)
            await ended
        finally:
            del self._in_flight[number]
            exchange = connection.take_exchange()
            if echoer:
                echoer.ended(connection, exchange)
            record(exchange)
        self.pool.give_back(connection, exchange)
        return exchange
