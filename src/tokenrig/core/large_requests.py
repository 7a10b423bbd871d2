"""Moves the work on a large request off the event loop, where everyone else would wait for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# Of the request that the running task serves. The library's calls have no body.
BODY_BYTES = ContextVar("body_bytes", default=0)

# Work on a body of up to the first size takes a few milliseconds at worst, and stays on the loop.
# Larger ones have a thread for each class of size. More threads would leave the loop less of the
# GIL, and with only one, an agent's long chat would wait behind somebody's 32 MiB.
_SMALL_BYTES, _LARGE_BYTES = 2**16, 2**20
_MEDIUM_THREAD = ThreadPoolExecutor(1, "medium-requests")
_LARGE_THREAD = ThreadPoolExecutor(1, "large-requests")


async def off_loop_if_large(work: Callable[[], T]) -> T:
    """Runs work whose time grows with the current request.

    It may run in another thread, so it must not use the loop or the request's allowance.
    """
    if (size := BODY_BYTES.get()) <= _SMALL_BYTES:
        return work()
    thread = _LARGE_THREAD if size > _LARGE_BYTES else _MEDIUM_THREAD
    return await asyncio.get_running_loop().run_in_executor(thread, work)
