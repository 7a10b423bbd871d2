"""What every engine offers to the layers above."""

from dataclasses import dataclass
from typing import Protocol

from tokenrig.core.events import Event
from tokenrig.core.requests import Generation, Prompt


@dataclass(frozen=True)
class EngineInfo:
    name: str
    context: int
    slots: int


class EventStream(Protocol):
    """Yields the events that have come since the last read, and raises if the request fails."""

    def __aiter__(self) -> "EventStream": ...

    async def __anext__(self) -> list[Event]: ...

    def close(self) -> None:
        """Cancels whatever is left of the request. The reader must always call it."""


class Engine(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def alive(self) -> bool: ...

    @property
    def in_flight(self) -> int: ...

    async def generate(self, request: Generation) -> EventStream:
        """Returns once the request is known to be valid, which may be long before it starts."""

    async def tokenize(self, prompt: Prompt, *, add_start: bool) -> list[int]: ...

    async def detokenize(self, tokens: tuple[int, ...]) -> str: ...

    async def close(self) -> None: ...
