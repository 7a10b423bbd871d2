"""Where a client's models run: under this process, or behind a URL."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.client.backend_memory import reply_allowance
from tokenrig.client.reply import Reply, reply_of
from tokenrig.core import reply as fold
from tokenrig.core.events import Vectors
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Embedding, Generation
from tokenrig.engines.engine import EventStream

# Requests that a batch keeps open where the slots are not known: twice a server's usual number.
USUAL_CONCURRENCY = 64


@dataclass(frozen=True, kw_only=True)
class Model:
    """What a server does not say is `None`."""

    id: str
    aliases: tuple[str, ...] = ()
    loaded: bool | None = None
    context: int | None = None


class Backend(Protocol):
    """It is made on the caller's thread, and used on the library's."""

    limits: Limits

    def afresh(self) -> "Backend":
        """The same with nothing open, for the child of a fork."""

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
        reply_allowance() as allowance,
        contextlib.closing(await backend.generate(model, request)) as stream,
    ):
        folded = fold.Reply(request.choices)
        async for events in stream:
            allowance.take_reply(events)
            folded.add(events)
    return reply_of(folded, with_logprobs=request.top_logprobs is not None)
