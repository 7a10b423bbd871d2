"""A model's replicas, started together and offered as one engine."""

import asyncio
import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from tokenrig.backends.engine_info import Activity, EngineInfo
from tokenrig.config.machine import available_memory
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Unavailable
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Embedding, Generation, Prompt
from tokenrig.engines.engine import Engine, EventStream, Launch, load_or_close
from tokenrig.engines.replicas import failover
from tokenrig.engines.replicas.replica import Replica, Start, Tally, cause_of, total
from tokenrig.engines.replicas.routing import Block, Offer, blocks_of, choose
from tokenrig.models.files import ModelFiles
from tokenrig.process.ray_placement import Node

log = logging.getLogger("tokenrig")


class SharedResources:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._preparing: asyncio.Future[ModelFiles] | None = None
        self._claiming = asyncio.Lock()
        self._granted = 0

    async def prepare(self, settings: ModelSettings) -> ModelFiles:
        """Replicas that start together share one download.

        One that starts later looks for the files again, since the cache may be emptied at any time.
        """
        if self._preparing is None or self._preparing.done():
            self._preparing = asyncio.ensure_future(self._launch.prepare(settings))
            # Everyone who waited for it may have been lost by the time it fails.
            self._preparing.add_done_callback(lambda done: done.cancelled() or done.exception())
            return await asyncio.shield(self._preparing)
        return msgspec.structs.replace(await asyncio.shield(self._preparing), notes=())

    async def claim(self, size: int, *, on_gpu: bool = False) -> None:
        """Claims memory for all replicas at once, so that a model that is too large is refused
        early.

        A lost worker's memory stays reserved for its replacement.
        """
        async with self._claiming:
            if size > self._granted:
                await self._launch.claim(size * self._launch.settings.workers, on_gpu=on_gpu)
                self._granted = size

    async def close(self) -> None:
        if self._preparing is not None:
            self._preparing.cancel()
            await asyncio.wait([self._preparing])


async def start(launch: Launch, start_one: Start) -> "Replicas":
    engine = Replicas(launch, start_one)
    await load_or_close(engine.load(), engine)
    return engine


class Replicas:
    def __init__(self, launch: Launch, start_one: Start) -> None:
        count = launch.settings.workers
        self._launch = launch
        self._provisions = SharedResources(launch)
        self._turns = itertools.count(1)
        self._change = asyncio.Event()
        self._started = False
        # Why it takes no more requests.
        self._ended: str | None = None
        self._threads = max(1, launch.threads // count)
        each = replace(launch, claim=self._provisions.claim, prepare=self._provisions.prepare)
        if launch.ray_address is not None:
            # This machine's cores say nothing about a node's.
            each = replace(each, threads=1)
        else:
            # They size their caches at the same moment, and each would count on all that is free.
            limit = min(filter(None, (launch.memory_limit, available_memory())))
            each = replace(each, threads=self._threads, memory_limit=limit // count)
        self._replicas = [
            Replica(replace(each, name=f"{launch.name} (replica {n})"), start_one, self._changed)
            for n in range(1, count + 1)
        ]

    async def load(self) -> None:
        """Waits for every first start. If only some find a place or survive it, they serve."""
        while True:
            failures = [replica.failure for replica in self._replicas if replica.failure]
            for failure in failures:
                if not _may_pass(failure) or len(failures) == len(self._replicas):
                    raise failure
            if all(replica.info or replica.failure for replica in self._replicas):
                break
            await self._change.wait()
        self._started = True
        if failures:
            log.warning(
                "%s: %d of %d replicas could not be started, and will be tried again. %s",
                *(self._launch.name, len(failures), len(self._replicas), cause_of(failures[0])),
            )

    @property
    def info(self) -> EngineInfo:
        """A replica that is being replaced still counts, so that the queue doesn't shrink."""
        known = [replica.info for replica in self._replicas if replica.info is not None]
        return replace(
            known[0],
            context=min(filter(None, (info.context for info in known)), default=None),
            slots=sum(info.slots or 0 for info in known) or None,
            cache_tokens=sum(info.cache_tokens or 0 for info in known) or None,
        )

    @property
    def activity(self) -> Activity:
        return total([replica.activity for replica in self._replicas])

    @property
    def tallies(self) -> tuple[Tally, ...]:
        return tuple(replace(replica.tally) for replica in self._replicas)

    def resident_bytes(self) -> int:
        return sum(worker.resident_bytes() for worker in self._workers())

    def use_threads(self, count: int) -> None:
        self._threads = max(1, count // len(self._replicas))
        self._share_threads()

    async def generate(self, request: Generation) -> EventStream:
        reuses = self._launch.settings.prefix_cache and request.reuse_prefix
        pick = functools.partial(self._pick, blocks=blocks_of(request) if reuses else ())
        return await failover.generate(pick, request)

    async def embed(self, request: Embedding) -> Vectors:
        return await failover.run(self._pick, len(request.inputs), lambda one: one.embed(request))

    async def tokenize(
        self, prompt: Prompt, *, add_start: bool, request: Generation | None = None
    ) -> list[int]:
        return await failover.run(
            self._pick, 1, lambda one: one.tokenize(prompt, add_start=add_start, request=request)
        )

    async def detokenize(self, tokens: tuple[int, ...]) -> str:
        return await failover.run(self._pick, 1, lambda one: one.detokenize(tokens))

    async def close(self) -> None:
        self._ended = self._ended or f"{self._launch.name} was unloaded."
        self._changed()
        await asyncio.gather(*(replica.close() for replica in self._replicas))
        await self._provisions.close()

    async def _pick(self, suspects: set[Node], blocks: Sequence[Block] = ()) -> Replica:
        """While none is serving, a request waits for a replacement as it would for a load."""
        while self._ended is None and not self._workers():
            for replica in self._replicas:
                replica.hurry()
            await self._change.wait()
        if self._ended is not None:
            raise Unavailable(self._ended)
        serving = [one for one in self._replicas if one.worker]
        # A node's workers are lost together, but we learn of them one by one.
        serving = [r for r in serving if r.worker and r.worker.node not in suspects] or serving
        slots = self._launch.settings.slots
        offers = [Offer(r.tally.load, slots, r.prefixes.held(blocks), r.turn) for r in serving]
        chosen = serving[choose(offers)]
        chosen.turn = next(self._turns)
        chosen.prefixes.add(blocks)
        return chosen

    def _workers(self) -> list[Engine]:
        return [replica.worker for replica in self._replicas if replica.worker is not None]

    def _share_threads(self) -> None:
        if self._launch.ray_address is None:
            for worker in self._workers():
                worker.use_threads(self._threads)

    def _changed(self) -> None:
        self._share_threads()
        failures = [replica.failure for replica in self._replicas if replica.failure]
        if self._started and self._ended is None and len(failures) == len(self._replicas):
            self._ended = (
                f"No replica of {self._launch.name} is left, and none could be started. "
                f"{cause_of(failures[0])}"
            )
            self._launch.on_lost(self._ended)
        self._change.set()
        self._change.clear()


def _may_pass(failure: Exception) -> bool:
    """Whether the failure is one worker's or node's, and not due to the model or its settings."""
    return isinstance(failure, Unavailable) and failure.code != "insufficient_memory"
