"""A remote's reply, as events."""

from collections.abc import Callable

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Event
from tokenrig.core.requests import Generation
from tokenrig.engines.remote.connection import Link
from tokenrig.engines.remote.request import Exchange
from tokenrig.engines.stream import Head
from tokenrig.protocol.upstream.negotiation import Negotiation
from tokenrig.protocol.upstream.reader import ReplyReader

_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")


class RemoteStream:
    """Reads only when it is read, so a slow client slows the remote and nothing piles up here."""

    _reader: ReplyReader

    def __init__(
        self,
        exchange: Exchange,
        request: Generation,
        link: Link,
        negotiation: Negotiation,
        on_taken: Callable[[Negotiation], None],
    ) -> None:
        """`on_taken` is called at the first events, since a refusal may follow a status of 200."""
        self._on_taken = on_taken
        self._negotiation = negotiation
        self._exchange = exchange
        self._request = request
        self._link = link
        self._first: list[Event] = []
        self._begun = False

    @property
    def head(self) -> Head:
        return Head(headers=self._exchange.headers, unmet=self._negotiation.unmet)

    async def start(self) -> None:
        """A reply that comes whole is read here, so that an error in it still has its status."""
        if not (await self._open() and self._request.streamed):
            self._first = await anext(self)

    def __aiter__(self) -> "RemoteStream":
        return self

    async def __anext__(self) -> list[Event]:
        if self._first:
            first, self._first = self._first, []
            return first
        while True:
            reader = self._reader
            while not reader.ended:
                try:
                    events = reader.feed(await self._exchange.read())
                except TokenrigError as error:
                    reader.ended, reader.error = True, error
                    break
                if events:
                    self._exchange.release()
                    if not self._begun:
                        self._begun = True
                        self._on_taken(self._negotiation)
                    if reader.ended:
                        self.close()
                    return events
            if reader.error is None:
                raise StopAsyncIteration
            if self._begun:
                raise reader.error
            await self._exchange.wait_to_retry(reader.error)
            await self._open()

    def close(self) -> None:
        self._exchange.close(complete=self._reader.ended and self._reader.error is None)

    async def _open(self) -> bool:
        streamed = (await self._exchange.open()).startswith(_STREAM_TYPES)
        secrets, most = self._link.secrets, self._link.upstream.event_bytes
        self._reader = ReplyReader(
            self._request, secrets, streamed=streamed, event_bytes=most, extras=True
        )
        return streamed
