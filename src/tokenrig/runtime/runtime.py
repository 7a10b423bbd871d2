"""Takes a request to its model: checks, defaults, the queue's limit and fallback."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.config.settings import ModelSettings, Settings, Task
from tokenrig.core.capabilities import check_capabilities
from tokenrig.core.errors import (
    OF_THE_REQUEST,
    InvalidInput,
    Overloaded,
    TokenrigError,
    Unavailable,
)
from tokenrig.core.events import Event, Reasoning, Text, ToolCallArguments, Usage, Vectors
from tokenrig.core.large_requests import off_loop_if_large
from tokenrig.core.requests import Embedding, Generation, Prompt, TokenIds
from tokenrig.core.validation import check_numbers
from tokenrig.engines.engine import Engine, EventStream
from tokenrig.engines.registry import spec_of, start_engine
from tokenrig.engines.stream import BufferedStream, Head, head_of
from tokenrig.protocol.extensions import (
    check_embedding_extensions,
    check_normalization,
    with_extensions,
)
from tokenrig.runtime.defaults import with_defaults
from tokenrig.runtime.loaded_model import LoadedModel, Meter, Status
from tokenrig.runtime.model_pool import ModelPool, Start
from tokenrig.runtime.model_registry import ModelRegistry

# Each of these events is counted as one token, until the usage gives the real number.
_TOKEN_EVENTS = frozenset({Text, Reasoning, ToolCallArguments})

log = logging.getLogger("tokenrig")

T = TypeVar("T")

_WRONG_TASK: dict[Task, str] = {
    "generate": "is an embedding model and writes no text. Use /v1/embeddings, or another model.",
    "embed": "writes text and gives no embeddings. Name an embedding model.",
}


class Answer:
    """A reply's stream of events. It keeps its model loaded until it ends or is closed."""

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
            if type(event) in _TOKEN_EVENTS:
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


class Runtime:
    """Methods take a model's configured name, as `model_registry.resolve` gives it."""

    def __init__(self, settings: Settings, start: Start = start_engine) -> None:
        self.model_registry = ModelRegistry(settings.models)
        self._max_waiting = settings.limits.waiting_requests
        self._log_prompts = settings.server.log_prompts
        self._pool = ModelPool(settings.server, settings.cluster, start)

    def status(self, name: str) -> Status:
        return self._pool.status(name)

    async def load(self, name: str) -> EngineInfo:
        """Loads once, however many ask together, and goes on if they stop waiting."""
        model = self._pool.admit(name, self.model_registry.settings(name))
        await model.settled.wait()
        if model.refusal is not None:
            raise model.refusal
        assert model.engine is not None
        return model.engine.info

    async def unload(self, name: str) -> bool:
        """Waits until its requests have ended and its memory is free. False if it wasn't loaded."""
        return await self._pool.unload(name)

    def dismiss(self, name: str) -> None:
        """Begins to unload it, so that no later request reaches it as it is loaded now."""
        self._pool.dismiss(name)

    async def close(self, *, drain: bool = False) -> None:
        """Refuses new requests, and fails those in flight: with `drain`, after `drain_timeout`."""
        await self._pool.close(drain=drain)

    async def generate(self, name: str, request: Generation) -> Answer:
        """The caller must close the answer."""
        names = self._candidates(
            name, has_ids=bool(request.logit_bias) or _has_ids(request.prompts)
        )
        attempt = functools.partial(self._generate, request, len(names) > 1)
        return await self._with_fallback(names, attempt)

    async def embed(
        self, name: str, request: Embedding, *, trusts_ids: bool = False
    ) -> tuple[str, Vectors]:
        """Also returns the name of the model that answered.

        `trusts_ids` says that any token ids in the input come from this model's tokenizer.
        """
        has_ids = _has_ids(request.inputs)

        async def embed(name: str) -> tuple[str, Vectors]:
            settings = self.model_registry.settings(name)
            if here := not spec_of(settings).remote:
                check_embedding_extensions(request, truncates=settings.truncate)
                if has_ids and not (trusts_ids or settings.allow_token_ids):
                    raise _foreign_ids(name)
            async with self._using(name, "embed") as engine:
                vectors = await engine.embed(request)
            if here:
                check_normalization(request, vectors)
            return name, vectors

        return await self._with_fallback(self._candidates(name, has_ids=has_ids), embed)

    async def tokenize(
        self, name: str, request: Generation, *, add_start: bool
    ) -> tuple[list[int], int | None]:
        """Returns the token ids, and the size of the model's context."""
        settings = self.model_registry.settings(name)
        request = await off_loop_if_large(lambda: _checked(request, settings))
        async with self._using(name, None) as engine:
            tokens = await engine.tokenize(request.prompts[0], add_start=add_start, request=request)
            return tokens, engine.info.context

    async def detokenize(self, name: str, tokens: tuple[int, ...]) -> str:
        async with self._using(name, None) as engine:
            return await engine.detokenize(tokens)

    def _candidates(self, name: str, *, has_ids: bool) -> list[str]:
        """A model and its fallbacks. Token ids mean other words to a model of another source."""
        settings = self.model_registry.settings
        names = [name, *self.model_registry.fallbacks(name)]
        return [n for n in names if not has_ids or settings(n).source == settings(name).source]

    async def _with_fallback(self, names: list[str], attempt: Callable[[str], Awaitable[T]]) -> T:
        """If all fail, the error is the first model's, since that is the one that was asked for."""
        first: TokenrigError | None = None
        for tried, following in zip(names, [*names[1:], None], strict=True):
            try:
                return await attempt(tried)
            except TokenrigError as error:
                if first is None and error.status in OF_THE_REQUEST:
                    raise
                first = first or error
                if len(names) > 1:
                    then = f"Trying {following}." if following else "It was the last fallback."
                    log.warning("%s failed: %s %s", tried, self._for_log(error), then)
        assert first is not None
        raise first

    def _for_log(self, error: TokenrigError) -> str:
        """A refusal may quote the prompt."""
        if error.status >= 500 or self._log_prompts:
            return error.message
        return f"It answered {error.status}."

    async def _generate(self, request: Generation, await_first: bool, name: str) -> Answer:
        """With `await_first`, a failure before the first events is raised here."""
        settings = self.model_registry.settings(name)
        request = await off_loop_if_large(lambda: _checked(request, settings))
        model, engine = await self._lease(name, "generate")
        with contextlib.ExitStack() as failing:
            release = functools.partial(self._pool.release, model)
            failing.callback(release)
            stream = await engine.generate(with_defaults(request, settings, engine.info))
            meter = self._pool.meter(name)
            answer = Answer(name, stream, release, meter, always_streams=spec_of(settings).local)
            failing.pop_all()
            failing.callback(answer.close)
            if await_first:
                await answer.begin()
            failing.pop_all()
        return answer

    @contextlib.asynccontextmanager
    async def _using(self, name: str, task: Task | None) -> AsyncIterator[Engine]:
        model, engine = await self._lease(name, task)
        try:
            yield engine
        finally:
            self._pool.release(model)

    async def _lease(self, name: str, task: Task | None) -> tuple[LoadedModel, Engine]:
        settings = self.model_registry.settings(name)
        _check_task(name, task, settings.task)
        model = self._pool.admit(name, settings)
        self._check_queue(model)
        self._pool.lease(model)
        try:
            await model.settled.wait()
            if (cause := model.refusal) is not None:
                # The client's request is not at fault if the model is.
                code = cause.code if isinstance(cause, Unavailable) else None
                raise Unavailable(f"{name} could not be loaded. {cause.message}", code=code)
            assert model.engine is not None
            _check_task(name, task, model.engine.info.task)
        except BaseException:
            self._pool.release(model)
            raise
        return model, model.engine

    def _check_queue(self, model: LoadedModel) -> None:
        """Nothing waits here for a remote, which has a queue and limits of its own."""
        asked = model.settings.slots * model.settings.workers
        slots = (model.engine.info.slots if model.engine else None) or asked
        if model.users >= slots + self._max_waiting and not spec_of(model.settings).remote:
            raise Overloaded(
                f"{model.name} is busy and its queue of {self._max_waiting} is full. "
                "Try again shortly, or raise waiting_requests under [limits]."
            )


def _checked(request: Generation, settings: ModelSettings) -> Generation:
    if not spec_of(settings).remote:
        request = with_extensions(request)
    engine = "local" if settings.engine == "auto" else settings.engine
    check_capabilities(request, engine, spec_of(settings).capabilities)
    if spec_of(settings).local:
        # Other servers know other types of format, and take any number that JSON can hold.
        request.json_format()
        check_numbers(request.response_format, "response_format")
        check_numbers(request.tools, "functions" if request.older_call_fields else "tools")
    return request


def _has_ids(prompts: Iterable[Prompt]) -> bool:
    return any(isinstance(prompt, TokenIds) for prompt in prompts)


def _foreign_ids(name: str) -> InvalidInput:
    return InvalidInput(
        f"The input is token ids, which may be those of another model than {name}. Send text: with "
        "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. If the ids are this "
        "model's, set allow_token_ids = true in its settings.",
        param="input",
        code="token_ids_not_allowed",
    )


def _check_task(name: str, wanted: Task | None, offered: Task | None) -> None:
    if wanted is not None and offered not in (None, wanted):
        raise InvalidInput(f"{name} {_WRONG_TASK[wanted]}", param="model", code="wrong_task")
