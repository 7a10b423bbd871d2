"""Runs a request on a program, with one reply for each choice, and queues it until it fits.

The queue is ours, because inside the program a queued request would run into its time limits. And
when llama-server's cache overflows, it fails every request that it is working on.

Choices are sent separately, because llama-server takes no more choices than it has slots, and gives
them all the same seed.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from typing import NamedTuple

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Event, Finish, Timings, ToolCallStart, Usage
from tokenrig.core.requests import Generation
from tokenrig.engines.managed.choice_stream import ChoiceStream, TextParsing
from tokenrig.engines.managed.program import Program
from tokenrig.engines.managed.replies import Reply, explained
from tokenrig.engines.managed.supervisor import Supervisor
from tokenrig.engines.stream import BufferedStream, Head
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream.bodies import Fields
from tokenrig.protocol.upstream.failures import bad_reply
from tokenrig.protocol.upstream.reader import ReplyReader

log = logging.getLogger("tokenrig")


class AdmissionQueue:
    """Admits requests in order of arrival, while there are slots and cache tokens for them."""

    def __init__(self, slots: int, tokens: int | None) -> None:
        self._slots = slots
        self._tokens = tokens
        self.held = 0
        self._queue: dict[asyncio.Future[None], int] = {}
        self.running = 0

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def is_free_for(self, tokens: int) -> bool:
        return not self._queue and self._fits(tokens)

    @contextlib.asynccontextmanager
    async def reserve(self, tokens: int) -> AsyncIterator[Callable[[int], Awaitable[None]]]:
        """Waits for a slot and `tokens` of cache, and yields a function that resizes the
        reservation.

        Resizing goes ahead of the queue. It first gives the old reservation up, so that no two
        requests can wait for each other.
        """
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()

        async def resize(wanted: int) -> None:
            nonlocal turn, tokens
            self._leave(turn, tokens)
            turn, tokens = loop.create_future(), wanted
            self._queue = {turn: tokens} | self._queue
            self._admit()
            await asyncio.shield(turn)

        self._queue[turn] = tokens
        self._admit()
        try:
            await asyncio.shield(turn)
            yield resize
        finally:
            self._leave(turn, tokens)
            self._admit()

    def _leave(self, turn: asyncio.Future[None], tokens: int) -> None:
        if self._queue.pop(turn, None) is None:
            self.running -= 1
            self.held -= tokens

    def _fits(self, tokens: int) -> bool:
        cached = self._tokens is None or self.held + tokens <= self._tokens
        return not self.running or (self.running < self._slots and cached)

    def _admit(self) -> None:
        while self._queue and self._fits(self._queue[turn := next(iter(self._queue))]):
            self.running += 1
            self.held += self._queue.pop(turn)
            turn.set_result(None)


class PreparedPrompt(NamedTuple):
    """One prompt, ready to send."""

    route: str
    body: Fields
    prompt_tokens: int
    # The stop strings that the program was not given.
    stops: tuple[str, ...]
    parsing: TextParsing | None
    # The character that was put inside typed special tokens, and that the model may copy.
    joiner: str
    # Whether the program itself was told to require a call.
    must_call: bool


class ManagedRequest:
    """Starts at once, and runs until it is done or its stream is closed."""

    def __init__(
        self,
        request: Generation,
        prepared: list[PreparedPrompt],
        program: Program,
        supervisor: Supervisor,
        admission: AdmissionQueue,
    ) -> None:
        self._request = request
        self._one = msgspec.structs.replace(request, prompts=request.prompts[:1], n=1)
        self._program = program
        self._supervisor = supervisor
        self._admission = admission
        # When it arrived, was first sent, and had its first token.
        self._marks = [time.monotonic()]
        self._usages: dict[int, Usage] = {}
        self.stream = BufferedStream(self._cancel)
        self.stream.head = Head(sum(prompt.prompt_tokens for prompt in prepared))
        # Set at the first token, or when there is an `error`.
        self.answered = asyncio.Event()
        self.error: TokenrigError | None = None
        self.is_queued = not admission.is_free_for(self._reply(0, prepared[0]).cache_tokens)
        self._tasks = [
            asyncio.create_task(self._run(index, prepared[index // request.n]))
            for index in range(request.choices)
        ]

    async def _run(self, index: int, prompt: PreparedPrompt) -> None:
        try:
            await self._generate(index, prompt)
        except TokenrigError as error:
            self._fail(error)
        except Exception as error:  # The reader would otherwise wait for ever.
            log.exception("Reading a program's reply failed unexpectedly.")
            self._fail(TokenrigError(f"Reading the reply failed unexpectedly: {error!r}"))

    def _reply(self, index: int, prompt: PreparedPrompt) -> Reply:
        request, body = self._request, prompt.body
        if request.seed is not None:
            chance = random.Random(f"{request.seed}/{index % request.n}")
            body = body | {"seed": chance.getrandbits(31)}
        open_ended = request.sampling.max_tokens is None
        return self._program.reply(prompt.route, body, prompt.prompt_tokens, open_ended=open_ended)

    async def _generate(self, index: int, prompt: PreparedPrompt) -> None:
        request, called = self._request, False
        choice = ChoiceStream(
            index, prompt.stops, prompt.prompt_tokens, prompt.parsing, echo=request.echo
        )
        async with contextlib.aclosing(self._chunks(self._reply(index, prompt), prompt)) as chunks:
            async for chunk, given in chunks:
                if given:
                    self.answered.set()
                    self._mark(2)
                if prompt.must_call:
                    called = called or any(isinstance(event, ToolCallStart) for event in given)
                    if not called and any(map(_is_natural_end, given)):
                        raise self._no_call()
                events = choice.take(chunk, given)
                if choice.usage is not None:
                    self._usages[index] = choice.usage
                    events += [self._usage()] if len(self._usages) == request.choices else []
                if events:
                    self.stream.put(events)
                if choice.usage is not None:
                    return

    async def _chunks(
        self, reply: Reply, prompt: PreparedPrompt
    ) -> AsyncGenerator[tuple[bytes, list[Event]]]:
        """Each chunk with its events, so that a reply can be cut at an exact token."""
        reader = ReplyReader(self._one, Secrets.of([]), streamed=True)
        joiner = prompt.joiner.encode()
        async with self._admission.reserve(reply.cache_tokens) as resize:
            while True:
                async with self._supervisor.using(computing=True) as process:
                    self._mark(1)
                    chunks = reply.chunks(process.client, self._one.trace)
                    try:
                        async with contextlib.aclosing(chunks):
                            async for given in chunks:
                                process.note_progress()
                                chunk = given.replace(joiner, b"") if joiner else given
                                yield chunk, reader.feed(chunk and b"data: %b\n\n" % chunk)
                                if reader.error is not None:
                                    raise reader.error
                    except TokenrigError as error:
                        raise explained(error) from None
                await resize(reply.cache_tokens)

    def _no_call(self) -> TokenrigError:
        return bad_reply(
            f"A call was required, and {self._program.name} ended the reply without one: it does "
            "not enforce tool_choice for this template. Set the model's tool_format, and "
            "tokenrig will.",
            "missing_tool_call",
        )

    def _mark(self, position: int) -> None:
        if len(self._marks) == position:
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


def _is_natural_end(event: Event) -> bool:
    return isinstance(event, Finish) and event.reason == "stop" and event.stop_reason is None
