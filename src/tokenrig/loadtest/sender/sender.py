"""Sends one request on whatever connection is free. When to send is the caller's business."""

from time import monotonic_ns

from tokenrig.loadtest.exchange import Exchange, Fault, Sent
from tokenrig.loadtest.sender.connection import Connection
from tokenrig.loadtest.sender.dialer_pool import Pool
from tokenrig.loadtest.sender.first_requests import Opening
from tokenrig.loadtest.sender.messages import Prepare, Pulse, Setup
from tokenrig.loadtest.sender.refusals import Trial
from tokenrig.loadtest.sender.sender_echo import Echoer
from tokenrig.loadtest.sender.sender_pending import pending
from tokenrig.loadtest.sender.token_budget import Budget
from tokenrig.loadtest.workload.conversation import Conversation


class Sender:
    """Every request that is written reaches its opening, even if its task is cancelled."""

    def __init__(
        self,
        setup: Setup,
        stage: Prepare,
        pool: Pool,
        trial: Trial,
        opening: Opening,
        echoer: Echoer | None,
    ) -> None:
        self.pool = pool
        self.trial, self.opening = trial, opening
        self.budget = None if stage.tokens_left is None else Budget(stage.tokens_left)
        self.started = self.rows_reached = 0
        self.paused_until = 0
        self._setup, self._stage, self._echoer = setup, stage, echoer
        self._numbers = stage.share.numbers()
        self._in_flight: dict[int, tuple[int, Connection]] = {}

    def pulse(self) -> Pulse:
        waiting = pending(self._in_flight) if self._stage.tell_pending else []
        return Pulse(self.started, len(self._in_flight), waiting)

    async def send(self, talk: Conversation, user: int, due: int | None = None) -> Exchange | None:
        """None if there are no tokens left for it. In open loop, it has the time when it is due."""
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
        # An open loop's users come and go, so whichever reply begins next is shown.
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
