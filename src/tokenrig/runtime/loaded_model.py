"""The state of one loaded model, its counters, and the status that is reported of it."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tokenrig.backends.engine_info import Activity, EngineInfo
from tokenrig.config.settings import ModelSettings, size
from tokenrig.core.errors import TokenrigError
from tokenrig.engines.engine import Engine
from tokenrig.engines.registry import spec_of
from tokenrig.engines.replicas.replica import Tally

_SECONDS_KEPT = 60
# The rate is over this many whole seconds, and the one that has begun.
_SECONDS_AVERAGED = 2

State = Literal["unloaded", "loading", "loaded", "unloading"]
Reason = Literal["asked", "idle", "evicted", "lost", "shutdown"]


class Meter:
    """Counts output tokens, and remembers those of each second of the last minute."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = 0
        self._clock = clock
        # For each recent second that had tokens: the total before it.
        self._marks: deque[tuple[int, int]] = deque(maxlen=_SECONDS_KEPT + 1)
        self._second_ends = float("-inf")

    def add(self, tokens: int) -> None:
        """Runs for every chunk that the server passes on."""
        if (now := self._clock()) >= self._second_ends:
            self._marks.append((int(now), self.total))
            self._second_ends = int(now) + 1
        self.total += tokens

    def per_second(self) -> float:
        now = self._clock()
        since = int(now) - _SECONDS_AVERAGED
        return (self.total - self._before(since)) / (now - since)

    def last_minute(self) -> list[int]:
        """The tokens of each whole second, oldest first."""
        now = int(self._clock())
        seconds = range(now - _SECONDS_KEPT, now)
        return [self._before(second + 1) - self._before(second) for second in seconds]

    def _before(self, second: int) -> int:
        return next((total for marked, total in self._marks if marked >= second), self.total)


@dataclass(eq=False)
class LoadedModel:
    """A model from the start of a load to the end of its unload. `ModelPool` changes its fields."""

    name: str
    settings: ModelSettings
    ray_address: str | None = None
    # Set once it has loaded, and until it begins to close.
    engine: Engine | None = None
    # The error for its requests, once it has failed to load or has begun to close.
    refusal: TokenrigError | None = None
    # Requests that it is serving, or that wait for it to load.
    users: int = 0
    last_used: float = 0
    loaded_at: float | None = None
    # Bytes that it was granted, and whether it is waiting for more.
    granted: int = 0
    claiming: bool = False
    # Why it is being unloaded. Once this is set, it takes no new requests.
    leaving: Reason | None = None
    idle_timer: asyncio.TimerHandle | None = None
    # Set when the load has ended, with either `engine` or `refusal`.
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    # Set when it is being unloaded and its requests have ended, or `drain_timeout` has passed.
    drained: asyncio.Event = field(default_factory=asyncio.Event)
    # Set when its engine has closed and its memory is free.
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def state(self) -> State:
        if self.leaving is not None:
            return "unloading"
        return "loading" if self.engine is None else "loaded"

    @property
    def idle(self) -> bool:
        return self.state == "loaded" and not self.users

    @property
    def here(self) -> bool:
        """Whether it takes this machine's cores and memory."""
        return self.ray_address is None and not spec_of(self.settings).remote

    @property
    def configured_threads(self) -> int | None:
        return self.settings.threads and self.settings.threads * self.settings.workers

    @property
    def configured_memory(self) -> int | None:
        each = self.settings.memory
        return None if each is None else size(each) * self.settings.workers

    @property
    def memory(self) -> int:
        """What counts against the limit: its grant, or its real size if that has grown larger."""
        if self.engine is None or not self.here:
            return self.granted
        return self.configured_memory or max(self.granted, self.engine.resident_bytes())


@dataclass
class History:
    """A model's counters since the runtime began, over all of its loads."""

    loads: int = 0
    failed_loads: int = 0
    load_seconds: float = 0
    unloads: Counter[Reason] = field(default_factory=Counter)
    # Why its last load failed, until one succeeds.
    error: str | None = None
    output: Meter = field(default_factory=Meter)


@dataclass(frozen=True)
class Status:
    state: State
    history: History
    requests: int = 0
    info: EngineInfo | None = None
    activity: Activity | None = None
    # Unix time.
    loaded_at: float | None = None
    # What counts against the limit, and what its processes really hold.
    memory: int = 0
    resident: int = 0
    replicas: tuple[Tally, ...] = ()
