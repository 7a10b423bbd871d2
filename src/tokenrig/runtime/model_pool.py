"""The loaded models: loading, eviction, and their shares of memory and cores.

Each stay has one task, which loads, waits, drains and closes. Everything else only sets flags
and counts, without awaiting, so no two changes interleave and there is no lock to hang on.
"""

import asyncio
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tokenrig.backends.sizing import describe_shortage
from tokenrig.config.machine import total_memory, usable_cores
from tokenrig.config.settings import ClusterSettings, ModelSettings, ServerSettings, seconds, size
from tokenrig.config.values import shown_size
from tokenrig.core.errors import TokenrigError, Unavailable
from tokenrig.engines.engine import Engine, Launch
from tokenrig.engines.registry import spec_of
from tokenrig.engines.replicas.engine import Replicas
from tokenrig.runtime.defaults import log_defaults
from tokenrig.runtime.loaded_model import History, LoadedModel, Meter, Reason, Status

K = TypeVar("K")

log = logging.getLogger("tokenrig")

Start = Callable[[Launch], Awaitable[Engine]]

_SHUTTING_DOWN = "The server is shutting down."
_WHY = {"asked": "as asked", "idle": "for being idle", "evicted": "to make room"}


class Holder(NamedTuple, Generic[K]):
    key: K
    size: int
    # Since when nothing has used it. None while something does.
    idle_since: float | None
    leaving: bool = False


def evictions(holders: Sequence[Holder[K]], room: int) -> list[K] | None:
    """The idle holders that must leave, so that the rest fit in `room`. None if that can't do it.

    The least recently used go first, and none goes whose leaving turns out not to be needed.
    """
    excess = sum(holder.size for holder in holders if not holder.leaving) - room
    idle = [holder for holder in holders if holder.idle_since is not None and not holder.leaving]
    chosen = []
    for holder in sorted(idle, key=lambda holder: holder.idle_since or 0):
        if excess > 0:
            chosen.append(holder)
            excess -= holder.size
    if excess > 0:
        return None
    for holder in chosen[::-1]:
        if excess + holder.size <= 0:
            chosen.remove(holder)
            excess += holder.size
    return [holder.key for holder in chosen]


def thread_share(cores: int, busy: Iterable[int | None]) -> int:
    """For each busy model that has not been given a number of threads, shown as None."""
    given = list(busy)
    return max(1, (cores - sum(filter(None, given))) // max(1, given.count(None)))


class GiveWay(Exception):
    """Two loads each hold what the other waits for. This one lets go, and starts again."""

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted


class MemoryGrants:
    def __init__(
        self,
        settings: ServerSettings,
        loaded_models: Collection[LoadedModel],
        evict: Callable[[LoadedModel], None],
    ) -> None:
        """`loaded_models` is live: its owner calls `changed` whenever one may have made room."""
        self.limit = None if settings.memory_limit is None else size(settings.memory_limit)
        self._patience = seconds(settings.drain_timeout)
        self._loaded_models = loaded_models
        self._evict = evict
        self._change = asyncio.Event()

    def changed(self) -> None:
        self._change.set()
        self._change.clear()

    async def claim(self, loaded_model: LoadedModel, wanted: int, *, on_gpu: bool) -> None:
        """Without a limit, the machine's memory is one for what runs on the CPU."""
        if not loaded_model.here:
            return
        wanted = loaded_model.stated_memory or wanted
        if on_gpu and self.limit is None:
            wanted = 0
        limit = self.limit or total_memory()
        if wanted > limit:
            raise self._refusal(loaded_model, wanted, limit, [])
        deadline = asyncio.get_running_loop().time() + self._patience
        try:
            while wanted > loaded_model.granted and not self._make_room(
                loaded_model, limit - wanted
            ):
                if loaded_model.granted and any(
                    o.claiming and o.granted for o in self._others(loaded_model)
                ):
                    raise GiveWay(wanted)
                loaded_model.claiming = True
                # A model that is closing ends by itself, and is worth any wait.
                closing = any(other.drained.is_set() for other in self._others(loaded_model))
                async with asyncio.timeout_at(None if closing else deadline):
                    await self._change.wait()
        except TimeoutError:
            raise self._refusal(loaded_model, wanted, limit, self._others(loaded_model)) from None
        finally:
            loaded_model.claiming = False
        loaded_model.granted = wanted
        self.changed()

    def _others(self, loaded_model: LoadedModel) -> list[LoadedModel]:
        return [
            other for other in self._loaded_models if other is not loaded_model and other.memory
        ]

    def _make_room(self, loaded_model: LoadedModel, room: int) -> bool:
        """Whether the others fit in `room` already. If not, it evicts those that will do it."""
        holders = [
            Holder(o, o.memory, o.last_used if o.idle else None, o.leaving is not None)
            for o in self._others(loaded_model)
        ]
        for victim in evictions(holders, room) or ():
            self._evict(victim)
        return sum(holder.size for holder in holders) <= room

    def _refusal(
        self, loaded_model: LoadedModel, wanted: int, limit: int, busy: list[LoadedModel]
    ) -> Unavailable:
        bound = "memory_limit is" if self.limit else "this machine has"
        # An engine claims its weights first, and its cache only once they are read.
        needs = "needs at least" if loaded_model.settings.memory is None else "needs"
        split = (
            f" for {loaded_model.settings.workers} replicas"
            if loaded_model.settings.workers > 1
            else ""
        )
        facts = f"{loaded_model.name} {needs} {shown_size(wanted)}{split}"
        facts += f", and {bound} {shown_size(limit)}"
        if busy:
            held = ", ".join(f"{other.name} {shown_size(other.memory)}" for other in busy)
            advice = f", of which models in use hold: {held}. Try again when they are idle"
        else:
            advice = ". Use smaller weights, or lower cache_tokens"
        more = ", or raise memory_limit under [server]" if self.limit else ""
        return Unavailable(f"{facts}{advice}{more}.", code="insufficient_memory")


class ModelPool:
    def __init__(self, settings: ServerSettings, cluster: ClusterSettings, start: Start) -> None:
        self._settings = settings
        self._cluster = cluster
        self._start = start
        self._cores = usable_cores()
        # In the order in which they began. A model has at most one that is not leaving.
        self._loaded_models: dict[LoadedModel, asyncio.Task[None]] = {}
        self._current: dict[str, LoadedModel] = {}
        self._history: defaultdict[str, History] = defaultdict(History)
        evict = functools.partial(self._leave, reason="evicted")
        self._memory = MemoryGrants(settings, self._loaded_models, evict)
        self._closed = False

    def current(self, name: str) -> LoadedModel | None:
        return self._current.get(name)

    def meter(self, name: str) -> Meter:
        return self._history[name].output

    def admit(self, name: str, settings: ModelSettings) -> LoadedModel:
        """The model's stay, which begins now if it has none that takes requests."""
        if self._closed:
            raise Unavailable(_SHUTTING_DOWN)
        if name not in self._current:
            earlier = self._loaded_models_of(name)
            loaded_model = self._current[name] = LoadedModel(
                name, settings, self._cluster.address_for(settings)
            )
            self._loaded_models[loaded_model] = asyncio.create_task(
                self._live(loaded_model, earlier)
            )
        return self._current[name]

    def lease(self, loaded_model: LoadedModel) -> None:
        """Until `release`, the model is neither evicted nor idle."""
        loaded_model.users += 1
        if loaded_model.users == 1:
            self._use_changed(loaded_model)

    def release(self, loaded_model: LoadedModel) -> None:
        loaded_model.users -= 1
        if not loaded_model.users:
            self._use_changed(loaded_model)

    def dismiss(self, name: str) -> None:
        if name in self._current:
            self._leave(self._current[name], "asked")

    async def unload(self, name: str) -> bool:
        """Whether there was anything to unload. Requests that come later load it again."""
        loaded_models = self._loaded_models_of(name)
        self.dismiss(name)
        for loaded_model in loaded_models:
            await loaded_model.gone.wait()
        return bool(loaded_models)

    async def close(self, *, drain: bool) -> None:
        self._closed = True
        loaded_models = list(self._loaded_models)
        for loaded_model in loaded_models:
            self._leave(loaded_model, "shutdown")
            if not drain:
                loaded_model.drained.set()
        for loaded_model in loaded_models:
            await loaded_model.gone.wait()

    def status(self, name: str) -> Status:
        loaded_models, history = self._loaded_models_of(name), self._history[name]
        if not loaded_models:
            return Status("unloaded", history)
        loaded_model, engines = (
            loaded_models[-1],
            [
                loaded_model.engine
                for loaded_model in loaded_models
                if loaded_model.engine is not None
            ],
        )
        return Status(
            loaded_model.state,
            history,
            sum(loaded_model.users for loaded_model in loaded_models),
            loaded_model.engine.info if loaded_model.engine else None,
            engines[0].activity if engines else None,
            loaded_model.loaded_at,
            sum(loaded_model.memory for loaded_model in loaded_models),
            sum(engine.resident_bytes() for engine in engines),
            loaded_model.engine.tallies if isinstance(loaded_model.engine, Replicas) else (),
        )

    def _loaded_models_of(self, name: str) -> list[LoadedModel]:
        return [loaded_model for loaded_model in self._loaded_models if loaded_model.name == name]

    def _leave(self, loaded_model: LoadedModel, reason: Reason) -> None:
        if loaded_model.leaving is None:
            loaded_model.leaving = reason
            del self._current[loaded_model.name]
            asyncio.get_running_loop().call_later(
                seconds(self._settings.drain_timeout), loaded_model.drained.set
            )
            self._use_changed(loaded_model)

    def _lost(self, loaded_model: LoadedModel, cause: str) -> None:
        log.error("%s", cause)
        self._leave(loaded_model, "lost")
        loaded_model.drained.set()

    def _use_changed(self, loaded_model: LoadedModel) -> None:
        loop = asyncio.get_running_loop()
        loaded_model.last_used = loop.time()
        if loaded_model.idle_timer is not None:
            loaded_model.idle_timer.cancel()
        if loaded_model.leaving and not loaded_model.users:
            loaded_model.drained.set()
        if spec_of(loaded_model.settings).remote:
            return
        after = loaded_model.settings.idle_unload or self._settings.idle_unload
        if loaded_model.idle and after is not None:
            loaded_model.idle_timer = loop.call_later(
                seconds(after), self._leave, loaded_model, "idle"
            )
        self._memory.changed()
        busy = [s for s in self._loaded_models if s.users and s.here]
        share = thread_share(self._cores, (s.stated_threads for s in busy))
        for other in busy:
            if other.engine is not None:
                other.engine.use_threads(share)

    async def _live(self, loaded_model: LoadedModel, earlier: list[LoadedModel]) -> None:
        loading = asyncio.create_task(self._load(loaded_model, earlier))
        try:
            await loaded_model.drained.wait()
        finally:
            # The loop's own end cancels this task, and the model is closed then too.
            self._leave(loaded_model, "shutdown")
            loading.cancel()
            await asyncio.wait([loading])
            await self._close(loaded_model)

    async def _load(self, loaded_model: LoadedModel, earlier: list[LoadedModel]) -> None:
        for other in earlier:
            await other.gone.wait()
        history, began = self._history[loaded_model.name], time.monotonic()
        try:
            loaded_model.engine = await self._launch(loaded_model)
        except Exception as error:
            if not isinstance(error, TokenrigError):
                log.exception("Loading %s failed unexpectedly.", loaded_model.name)
                error = Unavailable(f"Loading it failed unexpectedly: {error!r}")
            elif loaded_model.users:
                # A client may be gone by now, and it isn't the one who can mend this.
                log.error("%s could not be loaded. %s", loaded_model.name, error.message)
            history.failed_loads += 1
            loaded_model.refusal, history.error = error, error.message
            self._leave(loaded_model, "lost")
            loaded_model.drained.set()
        else:
            log_defaults(loaded_model.name, loaded_model.settings, loaded_model.engine.info)
            if shortage := describe_shortage(loaded_model.settings, loaded_model.engine.info):
                log.warning("%s: %s", loaded_model.name, shortage)
            history.loads += 1
            history.load_seconds += time.monotonic() - began
            loaded_model.loaded_at, history.error = time.time(), None
            self._use_changed(loaded_model)
            loaded_model.settled.set()

    async def _launch(self, loaded_model: LoadedModel) -> Engine:
        least = 0

        async def claim(size: int, *, on_gpu: bool = False) -> None:
            await self._memory.claim(loaded_model, max(size, least), on_gpu=on_gpu)

        threads = self._cores
        if not spec_of(loaded_model.settings).local:
            # Another program keeps the threads that it starts with.
            threads = thread_share(
                threads, (s.stated_threads for s in self._loaded_models if s.here)
            )
        lost = functools.partial(self._lost, loaded_model)
        limit = self._memory.limit if loaded_model.ray_address is None else None
        launch = Launch(
            loaded_model.name,
            loaded_model.settings,
            threads,
            limit,
            claim,
            lost,
            loaded_model.ray_address,
        )
        while True:
            try:
                return await self._start(launch)
            except GiveWay as yielded:
                least, loaded_model.granted = yielded.wanted, 0
                self._memory.changed()

    async def _close(self, loaded_model: LoadedModel) -> None:
        assert loaded_model.leaving is not None
        loaded_model.granted, engine, loaded_model.engine = (
            loaded_model.memory,
            loaded_model.engine,
            None,
        )
        cut = _SHUTTING_DOWN if self._closed else f"{loaded_model.name} was unloaded."
        loaded_model.refusal = loaded_model.refusal or Unavailable(cut)
        loaded_model.settled.set()
        try:
            if engine is not None:
                self._history[loaded_model.name].unloads[loaded_model.leaving] += 1
                await engine.close()
                if loaded_model.leaving in _WHY:
                    log.info("%s: unloaded %s", loaded_model.name, _WHY[loaded_model.leaving])
        finally:
            del self._loaded_models[loaded_model]
            loaded_model.gone.set()
            self._memory.changed()
