"""What every engine offers to the layers above, and what it may ask of them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from tokenrig.backends.engine_info import Activity, EngineInfo
from tokenrig.config.settings import ModelSettings
from tokenrig.core.events import Event, Vectors
from tokenrig.core.requests import Embedding, Generation, Prompt
from tokenrig.engines.prepare import prepare_in_child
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
    # The Ray cluster that its workers run on, if any. They use their nodes' cores, memory and
    # files.
    ray_address: str | None = None
    # Downloads and converts a local engine's files on this machine.
    prepare: Callable[[ModelSettings], Awaitable[ModelFiles]] = prepare_in_child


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
        """Called when its share of the cores changes. An engine that can't adapt does nothing."""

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
    """Closes the engine if its load fails or is cancelled. The closing can't be cancelled."""
    try:
        await load
    except BaseException:
        closing = asyncio.create_task(engine.close())
        try:
            await asyncio.shield(closing)
        finally:
            await asyncio.shield(closing)
        raise
