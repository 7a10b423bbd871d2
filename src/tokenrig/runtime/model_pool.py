"""The loaded models: loading, eviction, and their shares of memory and cores.

Each `LoadedModel` has one task, which loads it, waits, drains its requests and closes it. All
other code only sets flags and counts, without awaiting, so changes can't interleave and no lock is
needed.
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
_UNLOAD_REASONS = {"asked": "as asked", "idle": "for being idle", "evicted": "to make room"}


class Holder(NamedTuple, Generic[K]):
    """A model that holds memory, as the eviction policy sees it."""

    key: K
    size: int
    # When its last request ended. None while it has requests.
    idle_since: float | None
    leaving: bool = False


def evictions(holders: Sequence[Holder[K]], room: int) -> list[K] | None:
    """The idle holders to evict so that the rest fit in `room`, or None if that isn't enough.

    The least recently used are chosen first. One is spared if the later choices free enough.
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
    """The threads for each busy model that has no `threads` setting, which `busy` gives as None."""
    given = list(busy)
    return max(1, (cores - sum(filter(None, given))) // max(1, given.count(None)))


class _MemoryDeadlock(Exception):
    """Two loads each wait for memory that the other holds. One frees its own, and starts again."""

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted


class MemoryGrants:
    """Grants memory to models as they load, and evicts idle models to make room."""

    def __init__(
        self,
        settings: ServerSettings,
        models: Collection[LoadedModel],
        evict: Callable[[LoadedModel], None],
    ) -> None:
        """The caller keeps `models` up to date, and calls `changed` when memory may be free."""
        self.limit = None if settings.memory_limit is None else size(settings.memory_limit)
        self._timeout = seconds(settings.drain_timeout)
        self._models = models
        self._evict = evict
        self._changed_event = asyncio.Event()

    def changed(self) -> None:
        self._changed_event.set()
        self._changed_event.clear()

    async def claim(self, model: LoadedModel, wanted: int, *, on_gpu: bool) -> None:
        """Waits for room. With no `memory_limit`, models on the CPU share the machine's memory."""
        if not model.here:
            return
        wanted = model.configured_memory or wanted
        if on_gpu and self.limit is None:
            wanted = 0
        limit = self.limit or total_memory()
        if wanted > limit:
            raise self._refusal(model, wanted, limit, [])
        deadline = asyncio.get_running_loop().time() + self._timeout
        try:
            while wanted > model.granted and not self._make_room(model, limit - wanted):
                if model.granted and any(o.claiming and o.granted for o in self._others(model)):
                    raise _MemoryDeadlock(wanted)
                model.claiming = True
                # A model that is closing is sure to free its memory, so that wait has no deadline.
                closing = any(other.drained.is_set() for other in self._others(model))
                async with asyncio.timeout_at(None if closing else deadline):
                    await self._changed_event.wait()
        except TimeoutError:
            raise self._refusal(model, wanted, limit, self._others(model)) from None
        finally:
            model.claiming = False
        model.granted = wanted
        self.changed()

    def _others(self, model: LoadedModel) -> list[LoadedModel]:
        return [other for other in self._models if other is not model and other.memory]

    def _make_room(self, model: LoadedModel, room: int) -> bool:
        """Whether the others fit in `room` already. If not, it evicts those that will do it."""
        holders = [
            Holder(o, o.memory, o.last_used if o.idle else None, o.leaving is not None)
            for o in self._others(model)
        ]
        for victim in evictions(holders, room) or ():
            self._evict(victim)
        return sum(holder.size for holder in holders) <= room

    def _refusal(
        self, model: LoadedModel, wanted: int, limit: int, busy: list[LoadedModel]
    ) -> Unavailable:
        bound = "memory_limit is" if self.limit else "this machine has"
        # An engine claims its weights first, and its cache only once they are read.
        needs = "needs at least" if model.settings.memory is None else "needs"
        split = f" for {model.settings.workers} replicas" if model.settings.workers > 1 else ""
        facts = f"{model.name} {needs} {shown_size(wanted)}{split}"
        facts += f", and {bound} {shown_size(limit)}"
        if busy:
            held = ", ".join(f"{other.name} {shown_size(other.memory)}" for other in busy)
            advice = f", of which models in use hold: {held}. Try again when they are idle"
        else:
            advice = ". Use smaller weights, or lower cache_tokens"
        more = ", or raise memory_limit under [server]" if self.limit else ""
        return Unavailable(f"{facts}{advice}{more}.", code="insufficient_memory")


class ModelPool:
    """Owns every `LoadedModel`, from the start of its load to the end of its unload."""

    def __init__(self, settings: ServerSettings, cluster: ClusterSettings, start: Start) -> None:
        self._settings = settings
        self._cluster = cluster
        self._start = start
        self._cores = usable_cores()
        # Oldest first. A name may occur several times, but all except one are then unloading.
        self._models: dict[LoadedModel, asyncio.Task[None]] = {}
        self._current: dict[str, LoadedModel] = {}
        self._history: defaultdict[str, History] = defaultdict(History)
        evict = functools.partial(self._begin_unload, reason="evicted")
        self._memory = MemoryGrants(settings, self._models, evict)
        self._closed = False

    def current(self, name: str) -> LoadedModel | None:
        return self._current.get(name)

    def meter(self, name: str) -> Meter:
        return self._history[name].output

    def admit(self, name: str, settings: ModelSettings) -> LoadedModel:
        """Returns the model that takes this name's requests. If there is none, a load begins."""
        if self._closed:
            raise Unavailable(_SHUTTING_DOWN)
        if name not in self._current:
            earlier = self._models_named(name)
            model = self._current[name] = LoadedModel(
                name, settings, self._cluster.address_for(settings)
            )
            self._models[model] = asyncio.create_task(self._run(model, earlier))
        return self._current[name]

    def lease(self, model: LoadedModel) -> None:
        """Until `release`, the model is neither evicted nor idle."""
        model.users += 1
        if model.users == 1:
            self._usage_changed(model)

    def release(self, model: LoadedModel) -> None:
        model.users -= 1
        if not model.users:
            self._usage_changed(model)

    def dismiss(self, name: str) -> None:
        if name in self._current:
            self._begin_unload(self._current[name], "asked")

    async def unload(self, name: str) -> bool:
        """Whether there was anything to unload. Requests that come later load it again."""
        models = self._models_named(name)
        self.dismiss(name)
        for model in models:
            await model.gone.wait()
        return bool(models)

    async def close(self, *, drain: bool) -> None:
        self._closed = True
        models = list(self._models)
        for model in models:
            self._begin_unload(model, "shutdown")
            if not drain:
                model.drained.set()
        for model in models:
            await model.gone.wait()

    def status(self, name: str) -> Status:
        models, history = self._models_named(name), self._history[name]
        if not models:
            return Status("unloaded", history)
        newest = models[-1]
        engines = [model.engine for model in models if model.engine is not None]
        return Status(
            newest.state,
            history,
            sum(model.users for model in models),
            newest.engine.info if newest.engine else None,
            engines[0].activity if engines else None,
            newest.loaded_at,
            sum(model.memory for model in models),
            sum(engine.resident_bytes() for engine in engines),
            newest.engine.tallies if isinstance(newest.engine, Replicas) else (),
        )

    def _models_named(self, name: str) -> list[LoadedModel]:
        return [model for model in self._models if model.name == name]

    def _begin_unload(self, model: LoadedModel, reason: Reason) -> None:
        if model.leaving is None:
            model.leaving = reason
            del self._current[model.name]
            asyncio.get_running_loop().call_later(
                seconds(self._settings.drain_timeout), model.drained.set
            )
            self._usage_changed(model)

    def _lost(self, model: LoadedModel, cause: str) -> None:
        log.error("%s", cause)
        self._begin_unload(model, "lost")
        model.drained.set()

    def _usage_changed(self, model: LoadedModel) -> None:
        loop = asyncio.get_running_loop()
        model.last_used = loop.time()
        if model.idle_timer is not None:
            model.idle_timer.cancel()
        if model.leaving and not model.users:
            model.drained.set()
        if spec_of(model.settings).remote:
            return
        after = model.settings.idle_unload or self._settings.idle_unload
        if model.idle and after is not None:
            model.idle_timer = loop.call_later(seconds(after), self._begin_unload, model, "idle")
        self._memory.changed()
        busy = [other for other in self._models if other.users and other.here]
        share = thread_share(self._cores, (m.configured_threads for m in busy))
        for other in busy:
            if other.engine is not None:
                other.engine.use_threads(share)

    async def _run(self, model: LoadedModel, earlier: list[LoadedModel]) -> None:
        loading = asyncio.create_task(self._load(model, earlier))
        try:
            await model.drained.wait()
        finally:
            # The model is also closed if this task is cancelled because the event loop ends.
            self._begin_unload(model, "shutdown")
            loading.cancel()
            await asyncio.wait([loading])
            await self._close(model)

    async def _load(self, model: LoadedModel, earlier: list[LoadedModel]) -> None:
        for other in earlier:
            await other.gone.wait()
        history, began = self._history[model.name], time.monotonic()
        try:
            model.engine = await self._launch(model)
        except Exception as error:
            if not isinstance(error, TokenrigError):
                log.exception("Loading %s failed unexpectedly.", model.name)
                error = Unavailable(f"Loading it failed unexpectedly: {error!r}")
            elif model.users:
                # The clients get the error too, but only the operator can fix its cause.
                log.error("%s could not be loaded. %s", model.name, error.message)
            history.failed_loads += 1
            model.refusal, history.error = error, error.message
            self._begin_unload(model, "lost")
            model.drained.set()
        else:
            log_defaults(model.name, model.settings, model.engine.info)
            if shortage := describe_shortage(model.settings, model.engine.info):
                log.warning("%s: %s", model.name, shortage)
            history.loads += 1
            history.load_seconds += time.monotonic() - began
            model.loaded_at, history.error = time.time(), None
            self._usage_changed(model)
            model.settled.set()

    async def _launch(self, model: LoadedModel) -> Engine:
        least = 0

        async def claim(size: int, *, on_gpu: bool = False) -> None:
            await self._memory.claim(model, max(size, least), on_gpu=on_gpu)

        threads = self._cores
        if not spec_of(model.settings).local:
            # A managed program can't change its threads later, so it gets its share now.
            threads = thread_share(threads, (m.configured_threads for m in self._models if m.here))
        lost = functools.partial(self._lost, model)
        limit = self._memory.limit if model.ray_address is None else None
        launch = Launch(model.name, model.settings, threads, limit, claim, lost, model.ray_address)
        while True:
            try:
                return await self._start(launch)
            except _MemoryDeadlock as deadlock:
                least, model.granted = deadlock.wanted, 0
                self._memory.changed()

    async def _close(self, model: LoadedModel) -> None:
        assert model.leaving is not None
        model.granted, engine, model.engine = model.memory, model.engine, None
        cut = _SHUTTING_DOWN if self._closed else f"{model.name} was unloaded."
        model.refusal = model.refusal or Unavailable(cut)
        model.settled.set()
        try:
            if engine is not None:
                self._history[model.name].unloads[model.leaving] += 1
                await engine.close()
                if model.leaving in _UNLOAD_REASONS:
                    log.info("%s: unloaded %s", model.name, _UNLOAD_REASONS[model.leaving])
        finally:
            del self._models[model]
            model.gone.set()
            self._memory.changed()
