"""Retries a request on another replica if its worker is lost before it has begun to answer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tokenrig.core.errors import TokenrigError, Unavailable
from tokenrig.core.requests import Generation
from tokenrig.engines.engine import Engine, EventStream
from tokenrig.engines.replicas.replica import Replica
from tokenrig.engines.stream import BufferedStream, head_of
from tokenrig.process.ray_placement import Node

T = TypeVar("T")

# The request may be what crashes the workers, so the number of attempts is limited.
MOST_WORKERS = 3

# Chooses a replica, given the nodes on which this request has already lost a worker.
Pick = Callable[[set[Node]], Awaitable[Replica]]


async def run(pick: Pick, load: int, work: Callable[[Engine], Awaitable[T]]) -> T:
    """`work` is done again on another worker if it fails because its own was lost."""
    lost: list[Replica] = []
    suspects: set[Node] = set()
    while True:
        replica = await pick(suspects)
        worker, tally, losses = replica.worker, replica.tally, replica.tally.losses
        assert worker is not None
        if lost:
            lost[-1].tally.moved += 1
        tally.requests += 1
        tally.load += load
        try:
            return await work(worker)
        except Unavailable as error:
            if tally.losses == losses:
                raise
            lost.append(replica)
            suspects.update(filter(None, [worker.node]))
            if len(lost) == MOST_WORKERS:
                raise Unavailable(
                    f"{MOST_WORKERS} workers in turn were lost while they had this request, which "
                    f"may be the cause, so it is given to no other. {error.message}"
                ) from None
        finally:
            tally.load -= load


async def generate(pick: Pick, request: Generation) -> EventStream:
    accepted = asyncio.get_running_loop().create_future()

    def fail(error: Exception) -> None:
        if not accepted.done():
            accepted.set_exception(error)
        elif isinstance(error, TokenrigError):
            stream.fail(error)
        else:
            stream.fail(TokenrigError(f"It failed unexpectedly: {error!r}"))

    async def relay(worker: Engine) -> None:
        with contextlib.closing(await worker.generate(request)) as source:
            stream.head = head_of(source)
            if not accepted.done():
                accepted.set_result(None)
            stream.put(await anext(source))
            # Another worker would not go on with the same text, so from here a loss is final.
            try:
                async for events in source:
                    stream.put(events)
            except TokenrigError as error:
                stream.fail(error)

    async def see_through() -> None:
        try:
            await run(pick, request.choices, relay)
        except Exception as error:
            fail(error)

    def cancel() -> None:
        for task in running:
            task.cancel()

    stream = BufferedStream(cancel)
    running = [asyncio.create_task(see_through())]
    # A cancelled task keeps its frames, and the cycle would keep the prompt and all that is unread.
    running[0].add_done_callback(running.remove)
    try:
        await accepted
    except BaseException:
        cancel()
        raise
    return stream
