"""What every engine offers to the layers above, and what it may ask of them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenrig.config.settings import ModelSettings, Task
from tokenrig.core.events import Event, Vectors
from tokenrig.core.requests import Embedding, Generation, Prompt, Sampling
from tokenrig.engines.preparing import prepare_in_child
from tokenrig.models.files import ModelFiles


class Claim(Protocol):
    def __call__(self, size: int, *, on_gpu: bool = False) -> Awaitable[None]:
        """Returns once the model may take `size` bytes in all, or raises if it can't.

        It is called before the memory is taken, and again whenever the size is better known.
        """


@dataclass(frozen=True)
class Launch:
    """What an engine is started with."""

    name: str
    settings: ModelSettings
    # Its share of the cores, unless its settings name a number.
    threads: int
    # What all models together may take, for sizing a cache that the settings leave open.
    memory_limit: int | None
    claim: Claim
    # Called once, with the cause, if the engine is lost after it has started and before `close`.
    on_lost: Callable[[str], None]
    # Of the cluster that its workers run on. Their cores, memory and files are their nodes'.
    ray_address: str | None = None
    # Gets a local engine its files on this machine.
    prepare: Callable[[ModelSettings], Awaitable[ModelFiles]] = prepare_in_child


@dataclass(frozen=True)
class EngineInfo:
    name: str
    # None if only a request can tell, as with a remote.
    task: Task | None = None
    context: int | None = None
    # The most requests that it works on at once, if it knows.
    slots: int | None = None
    weight_bytes: int = 0
    on_gpu: bool = False
    cache_tokens: int | None = None
    # Whether it is known to have no chat template, and so joins a chat's messages.
    lacks_template: bool = False
    # What the model itself allows, for an engine that fits `context` to the free memory.
    model_context: int | None = None
    # From the model's own files: the sampling that they advise, and the rest that we can't use.
    advised_sampling: Sampling = field(default_factory=Sampling)
    skipped_sampling: tuple[str, ...] = ()


class Activity(NamedTuple):
    """Of a local engine, at its last step."""

    running: int = 0
    waiting: int = 0
    cached_tokens: int = 0
    # Tokens guessed ahead since it was loaded, and those of them that were right.
    drafted: int = 0
    accepted: int = 0


class EventStream(Protocol):
    """Yields the events that have come since the last read, and raises if the request fails."""

    def __aiter__(self) -> "EventStream": ...

    async def __anext__(self) -> list[Event]: ...

    def close(self) -> None:
        """Cancels whatever is left of the request. The reader must always call it, once or more."""


class Engine(Protocol):
    """Requests come with the model's defaults filled in, and checked against its capabilities."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def activity(self) -> Activity | None: ...

    def resident_bytes(self) -> int:
        """The memory of its own processes, now."""

    def use_threads(self, count: int) -> None:
        """Its share of the cores has changed. An engine that can't follow does nothing."""

    async def generate(self, request: Generation) -> EventStream:
        """Returns once the request is known to be valid, which may be long before it starts."""

    async def embed(self, request: Embedding) -> Vectors: ...

    async def tokenize(
        self, prompt: Prompt, *, add_start: bool, request: Generation | None = None
    ) -> list[int]:
        """`request` holds what else shapes a chat's prompt, such as its tools."""

    async def detokenize(self, tokens: tuple[int, ...]) -> str: ...

    async def close(self) -> None:
        """Fails what is in flight with `Unavailable`. It returns when the memory is free."""


async def load_or_close(load: Awaitable[None], engine: Engine) -> None:
    """An engine that fails to load, or is cancelled, is closed: a cancellation can't cut that."""
    try:
        await load
    except BaseException:
        closing = asyncio.create_task(engine.close())
        try:
            await asyncio.shield(closing)
        finally:
            await asyncio.shield(closing)
        raise
