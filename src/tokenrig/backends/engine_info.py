"""What an engine reports: fixed facts about its loaded model, and its current activity."""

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
    # The sampling defaults in the model's own files, and those of them that no engine supports.
    advised_sampling: Sampling = field(default_factory=Sampling)
    skipped_sampling: tuple[str, ...] = ()


class Activity(NamedTuple):
    """A local engine's load, as of its last step."""

    running: int = 0
    waiting: int = 0
    cached_tokens: int = 0
    # Draft tokens proposed since the model was loaded, and how many of them were accepted.
    drafted: int = 0
    accepted: int = 0
