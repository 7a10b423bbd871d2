"""A request's events, with the lease that keeps its model loaded while they come."""

import asyncio
from collections.abc import Callable
from functools import partial

from tokenrig.core.events import Event, Reasoning, Text, ToolCallArguments, Usage
from tokenrig.engines.engine import EventStream
from tokenrig.engines.stream import BufferedStream, Head, head_of
from tokenrig.runtime.loaded_model_meter import Meter

# Until the usage says otherwise, each of these is taken for one token.
_PIECES = frozenset({Text, Reasoning, ToolCallArguments})


class Answer:
    def __init__(
        self,
        model: str,
        stream: EventStream,
        release: Callable[[], None],
        meter: Meter,
        *,
        always_streams: bool,
    ) -> None:
        # The configured name of the model that answers, which may be a fallback.
        self.model = model
        # Whether events come as they are made even if the request is not `streamed`.
        self.always_streams = always_streams
        self._stream = stream
        self._release: Callable[[], None] | None = release
        self._first: list[Event] = []
        self._meter = meter
        self._counted = 0
        if isinstance(stream, BufferedStream):
            # A reader that has stalled must not keep the model from being evicted.
            stream.when_ended(partial(asyncio.get_running_loop().call_soon, self._end_lease))

    @property
    def head(self) -> Head:
        return head_of(self._stream)

    async def begin(self) -> None:
        """Waits for the first events, and keeps them for the reader."""
        self._first = await anext(self)

    def __aiter__(self) -> "Answer":
        return self

    async def __anext__(self) -> list[Event]:
        if self._first:
            first, self._first = self._first, []
            return first
        events = await self._stream.__anext__()
        tokens = 0
        for event in events:
            if type(event) in _PIECES:
                tokens += 1
            elif type(event) is Usage:
                tokens = max(tokens, (event.output_tokens or 0) - self._counted)
        self._counted += tokens
        self._meter.add(tokens)
        return events

    def close(self) -> None:
        self._stream.close()
        self._end_lease()

    def _end_lease(self) -> None:
        if self._release is not None:
            release, self._release = self._release, None
            release()
