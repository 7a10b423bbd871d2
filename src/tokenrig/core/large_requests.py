"""Moves the work on a large request off the event loop, where everyone else would wait for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# The body size of the current task's request. It is 0 for the library's calls, which have no body.
BODY_BYTES = ContextVar("body_bytes", default=0)

# A body up to the first size takes a few milliseconds at worst, so it is handled on the loop.
# Medium and large bodies have one thread each. More threads would take more of the GIL from the
# loop, and with a single thread, an agent's long chat would wait behind a 32 MiB request.
_SMALL_BYTES, _LARGE_BYTES = 2**16, 2**20
_MEDIUM_THREAD = ThreadPoolExecutor(1, "medium-requests")
_LARGE_THREAD = ThreadPoolExecutor(1, "large-requests")


async def off_loop_if_large(work: Callable[[], T]) -> T:
    """Runs work whose duration grows with the size of the current request.

    It may run in another thread, so it must not use the loop or the request's `RequestMemory`.
    """
    if (size := BODY_BYTES.get()) <= _SMALL_BYTES:
        return work()
    thread = _LARGE_THREAD if size > _LARGE_BYTES else _MEDIUM_THREAD
    return await asyncio.get_running_loop().run_in_executor(thread, work)
