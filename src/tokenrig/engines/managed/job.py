"""A request in a program: one request of the program's for each choice, joined into one stream.

llama-server takes no more choices than it has slots, and gives them all the same seed.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from tokenrig.core.errors import Overloaded, TokenrigError
from tokenrig.core.events import Timings, Usage
from tokenrig.core.requests import Generation
from tokenrig.engines.managed.choice import Choice, Reading
from tokenrig.engines.managed.room import Room
from tokenrig.engines.managed.supervisor import Supervisor
from tokenrig.engines.stream import BufferedStream
from tokenrig.wire.upstream.bodies import Fields

log = logging.getLogger("tokenrig")

_OVERFLOW = "Context size has been exceeded"


class Order(NamedTuple):
    """One prompt, ready to send."""

    route: str
    body: Fields
    prompt_tokens: int
    # What each of its choices is expected to take of the cache.
    cache_tokens: int
    # The stop strings that the program was not given.
    stops: tuple[str, ...]
    reading: Reading | None


class Job:
    """Starts at once, and runs until it is done or its stream is closed."""

    def __init__(
        self,
        request: Generation,
        orders: list[Order],
        supervisor: Supervisor,
        room: Room,
    ) -> None:
        self._request = request
        self._one = msgspec.structs.replace(request, prompts=request.prompts[:1], n=1)
        self._supervisor = supervisor
        self._room = room
        # When it arrived, was first sent, and had its first token.
        self._marks = [time.monotonic()]
        self._usages: dict[int, Usage] = {}
        self.stream = BufferedStream(self._cancel)
        # Set at the first token, or when there is an `error`.
        self.answered = asyncio.Event()
        self.error: TokenrigError | None = None
        self._tasks = [
            asyncio.create_task(self._run(index, orders[index // request.n]))
            for index in range(request.choices)
        ]

    async def _run(self, index: int, order: Order) -> None:
        try:
            await self._generate(index, order)
        except TokenrigError as error:
            self._fail(_explained(error))
        except Exception as error:  # The reader would otherwise wait for ever.
            log.exception("Reading a program's reply failed unexpectedly.")
            self._fail(TokenrigError(f"Reading the reply failed unexpectedly: {error!r}"))

    async def _generate(self, index: int, order: Order) -> None:
        request, body = self._request, order.body
        if request.seed is not None:
            chance = random.Random(f"{request.seed}/{index % request.n}")
            body = body | {"seed": chance.getrandbits(31)}
        choice = Choice(index, order.stops, order.prompt_tokens, order.reading, echo=request.echo)
        place = self._room.place(order.cache_tokens)
        async with place, self._supervisor.using(computing=True) as run:
            self._mark(1)
            chunks = run.client.chunks(order.route, body, self._one)
            async with contextlib.aclosing(chunks):
                async for chunk, given in chunks:
                    run.note_progress()
                    if given:
                        self.answered.set()
                        self._mark(2)
                    events = choice.take(chunk, given)
                    if choice.usage is not None:
                        self._usages[index] = choice.usage
                        events += [self._usage()] if len(self._usages) == request.choices else []
                    if events:
                        self.stream.put(events)
                    if choice.usage is not None:
                        return

    def _mark(self, place: int) -> None:
        if len(self._marks) == place:
            self._marks.append(time.monotonic())

    def _usage(self) -> Usage:
        """A prompt is counted once, whatever `n` is."""
        every = self._usages.values()
        firsts = [usage for index, usage in self._usages.items() if index % self._request.n == 0]
        return Usage(
            _total(usage.input_tokens for usage in firsts),
            _total(usage.output_tokens for usage in every),
            _total(usage.cached_tokens for usage in firsts),
            Timings.between(*self._marks, time.monotonic()),
            _total(usage.reasoning_tokens for usage in every),
        )

    def _fail(self, error: TokenrigError) -> None:
        if self.error is None:
            self.error = error
            self.stream.fail(error)
            self.answered.set()
            self._cancel()

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


def _total(counts: Iterable[int | None]) -> int | None:
    given = list(counts)
    return None if None in given else sum(count or 0 for count in given)


def _explained(error: TokenrigError) -> TokenrigError:
    if error.status != 500 or _OVERFLOW not in error.message:
        return error
    return Overloaded(
        "The replies in progress outgrew llama-server's cache, and it ended them all. Try again "
        "with a max_tokens, so that room is kept for the reply, or raise cache_tokens."
    )
