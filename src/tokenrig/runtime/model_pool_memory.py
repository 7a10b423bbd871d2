"""Grants a loading model its memory, once others have made room."""

import asyncio
from collections.abc import Callable, Collection

from tokenrig.config.machine import total_memory
from tokenrig.config.settings import ServerSettings, seconds, size
from tokenrig.config.values import shown_size
from tokenrig.core.errors import Unavailable
from tokenrig.runtime.loaded_model import Stay
from tokenrig.runtime.model_pool_policy import Holder, evictions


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
