"""What a loaded model says of itself, and of its load at this moment."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenrig.config.settings import Task
from tokenrig.core.requests import Sampling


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
