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
from tokenrig.engines.registry import kind_of
from tokenrig.engines.replicas.engine import Replicas
from tokenrig.runtime.defaults import log_defaults
from tokenrig.runtime.loaded_model import History, Meter, Reason, Status, Stay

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


class Memory:
    def __init__(
        self, settings: ServerSettings, stays: Collection[Stay], evict: Callable[[Stay], None]
    ) -> None:
        """`stays` is live: its owner calls `changed` whenever one may have made room."""
        self.limit = None if settings.memory_limit is None else size(settings.memory_limit)
        self._patience = seconds(settings.drain_timeout)
        self._stays = stays
        self._evict = evict
        self._change = asyncio.Event()

    def changed(self) -> None:
        self._change.set()
        self._change.clear()

    async def claim(self, stay: Stay, wanted: int, *, on_gpu: bool) -> None:
        """Without a limit, the machine's memory is one for what runs on the CPU."""
        if not stay.here:
            return
        wanted = stay.stated_memory or wanted
        if on_gpu and self.limit is None:
            wanted = 0
        limit = self.limit or total_memory()
        if wanted > limit:
            raise self._refusal(stay, wanted, limit, [])
        deadline = asyncio.get_running_loop().time() + self._patience
        try:
            while wanted > stay.granted and not self._make_room(stay, limit - wanted):
                if stay.granted and any(o.claiming and o.granted for o in self._others(stay)):
                    raise GiveWay(wanted)
                stay.claiming = True
                # A model that is closing ends by itself, and is worth any wait.
                closing = any(other.drained.is_set() for other in self._others(stay))
                async with asyncio.timeout_at(None if closing else deadline):
                    await self._change.wait()
        except TimeoutError:
            raise self._refusal(stay, wanted, limit, self._others(stay)) from None
        finally:
            stay.claiming = False
        stay.granted = wanted
        self.changed()

    def _others(self, stay: Stay) -> list[Stay]:
        return [other for other in self._stays if other is not stay and other.memory]

    def _make_room(self, stay: Stay, room: int) -> bool:
        """Whether the others fit in `room` already. If not, it evicts those that will do it."""
        holders = [
            Holder(o, o.memory, o.last_used if o.idle else None, o.leaving is not None)
            for o in self._others(stay)
        ]
        for victim in evictions(holders, room) or ():
            self._evict(victim)
        return sum(holder.size for holder in holders) <= room

    def _refusal(self, stay: Stay, wanted: int, limit: int, busy: list[Stay]) -> Unavailable:
        bound = "memory_limit is" if self.limit else "this machine has"
        # An engine claims its weights first, and its cache only once they are read.
        needs = "needs at least" if stay.settings.memory is None else "needs"
        split = f" for {stay.settings.workers} replicas" if stay.settings.workers > 1 else ""
        facts = f"{stay.name} {needs} {shown_size(wanted)}{split}, and {bound} {shown_size(limit)}"
        if busy:
            held = ", ".join(f"{other.name} {shown_size(other.memory)}" for other in busy)
            advice = f", of which models in use hold: {held}. Try again when they are idle"
        else:
            advice = ". Use smaller weights, or lower cache_tokens"
        more = ", or raise memory_limit under [server]" if self.limit else ""
        return Unavailable(f"{facts}{advice}{more}.", code="insufficient_memory")


class Residents:
    def __init__(self, settings: ServerSettings, cluster: ClusterSettings, start: Start) -> None:
        self._settings = settings
        self._cluster = cluster
        self._start = start
        self._cores = usable_cores()
        # In the order in which they began. A model has at most one that is not leaving.
        self._stays: dict[Stay, asyncio.Task[None]] = {}
        self._current: dict[str, Stay] = {}
        self._history: defaultdict[str, History] = defaultdict(History)
        evict = functools.partial(self._leave, reason="evicted")
        self._memory = Memory(settings, self._stays, evict)
        self._closed = False

    def current(self, name: str) -> Stay | None:
        return self._current.get(name)

    def meter(self, name: str) -> Meter:
        return self._history[name].output

    def admit(self, name: str, settings: ModelSettings) -> Stay:
        """The model's stay, which begins now if it has none that takes requests."""
        if self._closed:
            raise Unavailable(_SHUTTING_DOWN)
        if name not in self._current:
            earlier = self._stays_of(name)
            stay = self._current[name] = Stay(name, settings, self._cluster.address_for(settings))
            self._stays[stay] = asyncio.create_task(self._live(stay, earlier))
        return self._current[name]

    def lease(self, stay: Stay) -> None:
        """Until `release`, the model is neither evicted nor idle."""
        stay.users += 1
        if stay.users == 1:
            self._use_changed(stay)

    def release(self, stay: Stay) -> None:
        stay.users -= 1
        if not stay.users:
            self._use_changed(stay)

    def dismiss(self, name: str) -> None:
        if name in self._current:
            self._leave(self._current[name], "asked")

    async def unload(self, name: str) -> bool:
        """Whether there was anything to unload. Requests that come later load it again."""
        stays = self._stays_of(name)
        self.dismiss(name)
        for stay in stays:
            await stay.gone.wait()
        return bool(stays)

    async def close(self, *, drain: bool) -> None:
        self._closed = True
        stays = list(self._stays)
        for stay in stays:
            self._leave(stay, "shutdown")
            if not drain:
                stay.drained.set()
        for stay in stays:
            await stay.gone.wait()

    def status(self, name: str) -> Status:
        stays, history = self._stays_of(name), self._history[name]
        if not stays:
            return Status("unloaded", history)
        stay, engines = stays[-1], [stay.engine for stay in stays if stay.engine is not None]
        return Status(
            stay.state,
            history,
            sum(stay.users for stay in stays),
            stay.engine.info if stay.engine else None,
            engines[0].activity if engines else None,
            stay.loaded_at,
            sum(stay.memory for stay in stays),
            sum(engine.resident_bytes() for engine in engines),
            stay.engine.tallies if isinstance(stay.engine, Replicas) else (),
        )

    def _stays_of(self, name: str) -> list[Stay]:
        return [stay for stay in self._stays if stay.name == name]

    def _leave(self, stay: Stay, reason: Reason) -> None:
        if stay.leaving is None:
            stay.leaving = reason
            del self._current[stay.name]
            asyncio.get_running_loop().call_later(
                seconds(self._settings.drain_timeout), stay.drained.set
            )
            self._use_changed(stay)

    def _lost(self, stay: Stay, cause: str) -> None:
        log.error("%s", cause)
        self._leave(stay, "lost")
        stay.drained.set()

    def _use_changed(self, stay: Stay) -> None:
        loop = asyncio.get_running_loop()
        stay.last_used = loop.time()
        if stay.idle_timer is not None:
            stay.idle_timer.cancel()
        if stay.leaving and not stay.users:
            stay.drained.set()
        if kind_of(stay.settings).remote:
            return
        after = stay.settings.idle_unload or self._settings.idle_unload
        if stay.idle and after is not None:
            stay.idle_timer = loop.call_later(seconds(after), self._leave, stay, "idle")
        self._memory.changed()
        busy = [s for s in self._stays if s.users and s.here]
        share = thread_share(self._cores, (s.stated_threads for s in busy))
        for other in busy:
            if other.engine is not None:
                other.engine.use_threads(share)

    async def _live(self, stay: Stay, earlier: list[Stay]) -> None:
        loading = asyncio.create_task(self._load(stay, earlier))
        try:
            await stay.drained.wait()
        finally:
            # The loop's own end cancels this task, and the model is closed then too.
            self._leave(stay, "shutdown")
            loading.cancel()
            await asyncio.wait([loading])
            await self._close(stay)

    async def _load(self, stay: Stay, earlier: list[Stay]) -> None:
        for other in earlier:
            await other.gone.wait()
        history, began = self._history[stay.name], time.monotonic()
        try:
            stay.engine = await self._launch(stay)
        except Exception as error:
            if not isinstance(error, TokenrigError):
                log.exception("Loading %s failed unexpectedly.", stay.name)
                error = Unavailable(f"Loading it failed unexpectedly: {error!r}")
            elif stay.users:
                # A client may be gone by now, and it isn't the one who can mend this.
                log.error("%s could not be loaded. %s", stay.name, error.message)
            history.failed_loads += 1
            stay.refusal, history.error = error, error.message
            self._leave(stay, "lost")
            stay.drained.set()
        else:
            log_defaults(stay.name, stay.settings, stay.engine.info)
            if shortage := describe_shortage(stay.settings, stay.engine.info):
                log.warning("%s: %s", stay.name, shortage)
            history.loads += 1
            history.load_seconds += time.monotonic() - began
            stay.loaded_at, history.error = time.time(), None
            self._use_changed(stay)
            stay.settled.set()

    async def _launch(self, stay: Stay) -> Engine:
        least = 0

        async def claim(size: int, *, on_gpu: bool = False) -> None:
            await self._memory.claim(stay, max(size, least), on_gpu=on_gpu)

        threads = self._cores
        if not kind_of(stay.settings).local:
            # Another program keeps the threads that it starts with.
            threads = thread_share(threads, (s.stated_threads for s in self._stays if s.here))
        lost = functools.partial(self._lost, stay)
        limit = self._memory.limit if stay.ray_address is None else None
        launch = Launch(stay.name, stay.settings, threads, limit, claim, lost, stay.ray_address)
        while True:
            try:
                return await self._start(launch)
            except GiveWay as yielded:
                least, stay.granted = yielded.wanted, 0
                self._memory.changed()

    async def _close(self, stay: Stay) -> None:
        assert stay.leaving is not None
        stay.granted, engine, stay.engine = stay.memory, stay.engine, None
        cut = _SHUTTING_DOWN if self._closed else f"{stay.name} was unloaded."
        stay.refusal = stay.refusal or Unavailable(cut)
        stay.settled.set()
        try:
            if engine is not None:
                self._history[stay.name].unloads[stay.leaving] += 1
                await engine.close()
                if stay.leaving in _WHY:
                    log.info("%s: unloaded %s", stay.name, _WHY[stay.leaving])
        finally:
            del self._stays[stay]
            stay.gone.set()
            self._memory.changed()
