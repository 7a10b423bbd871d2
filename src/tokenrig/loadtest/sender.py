"""Sends one request on whatever connection is free. When to send is the caller's business."""

from collections.abc import Callable
from time import monotonic_ns

from tokenrig.loadtest.connection import Connection
from tokenrig.loadtest.dialer import Dialer
from tokenrig.loadtest.exchange import Exchange, Fault
from tokenrig.loadtest.refusals import Trial

Sink = Callable[[Exchange], None]


class Sender:
    """Every request that is written reaches the sink, even if its task is cancelled."""

    def __init__(self, dialer: Dialer, trial: Trial, sink: Sink) -> None:
        self.peak_in_flight = 0
        self._dialer = dialer
        self._trial = trial
        self._sink = sink
        self._idle: list[Connection] = []
        self._in_flight = 0

    async def connect(self, count: int) -> None:
        await self._dialer.open_ahead(count, self._idle)

    async def may_go_on(self) -> bool:
        return await self._trial.may_go_on()

    async def send(self, request: bytes) -> Exchange:
        self._trial.began()
        asked = monotonic_ns()
        connection = self._take_idle() or await self._dialer.open()
        if isinstance(connection, Fault):
            return self._record(Exchange(asked, monotonic_ns(), fault=connection))
        self._in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self._in_flight)
        try:
            await connection.send(request)
        finally:
            self._in_flight -= 1
            exchange = self._record(connection.take_exchange())
        if self._dialer.keep(connection, exchange):
            self._idle.append(connection)
        return exchange

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take_idle(self) -> Connection | None:
        # The most recently used is the least likely to be closed for idleness as we write.
        while self._idle:
            if (connection := self._idle.pop()).is_open:
                return connection
        return None

    def _record(self, exchange: Exchange) -> Exchange:
        self._trial.ended(exchange)
        self._sink(exchange)
        return exchange
