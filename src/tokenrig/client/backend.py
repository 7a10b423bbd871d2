"""Where a client's models run: under this process, or behind a URL."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.client.reply import Reply, reply_of
from tokenrig.config.machine import total_memory
from tokenrig.core import reply as fold
from tokenrig.core.events import Vectors
from tokenrig.core.limits import Limits
from tokenrig.core.request_memory import CURRENT, MemoryPool, RequestMemory
from tokenrig.core.requests import Embedding, Generation
from tokenrig.engines.engine import EventStream

# Requests that a batch keeps open where the slots are not known: twice a server's usual number.
USUAL_CONCURRENCY = 64


@functools.cache
def _pool(pid: int) -> MemoryPool:
    """One pool for each process, since the child of a fork has none of its parent's requests."""
    return MemoryPool(total_memory() // 4, setting=None)


@contextlib.contextmanager
def reply_memory() -> Iterator[RequestMemory]:
    """Opens one request's memory, on the library's thread. Engines charge their buffers to it."""
    with contextlib.closing(RequestMemory(_pool(os.getpid()))) as memory:
        token = CURRENT.set(memory)
        try:
            yield memory
        finally:
            CURRENT.reset(token)


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model that a client can use. A field is `None` if the server does not report it."""

    id: str
    aliases: tuple[str, ...] = ()
    loaded: bool | None = None
    context: int | None = None


class Backend(Protocol):
    """Runs a client's requests. It is made on the caller's thread, and used on the library's."""

    limits: Limits

    def afresh(self) -> "Backend":
        """A copy with no model loaded and no connection open, for the child of a fork."""

    async def generate(self, model: str, request: Generation) -> EventStream: ...

    async def embed(self, model: str, request: Embedding) -> Vectors: ...

    async def concurrency(self, model: str, wanted: int | None) -> int:
        """How many requests a batch may keep open. It raises if none could succeed."""

    async def identity(self, model: str) -> dict[str, Any]:
        """What decides the model's replies besides its name, as far as is known here."""

    async def load(self, model: str, settings: Mapping[str, object]) -> EngineInfo | None: ...

    async def unload(self, model: str) -> None: ...

    async def models(self) -> list[Model]: ...

    async def close(self) -> None: ...


async def whole_reply(backend: Backend, model: str, request: Generation) -> Reply:
    with (
        reply_memory() as memory,
        contextlib.closing(await backend.generate(model, request)) as stream,
    ):
        folded = fold.Reply(request.choices)
        async for events in stream:
            memory.take_reply(events)
            folded.add(events)
    return reply_of(folded, with_logprobs=request.top_logprobs is not None)
