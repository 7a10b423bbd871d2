"""Bounds the memory of all the replies that a process's clients are receiving at one time."""

import contextlib
import functools
import os
from collections.abc import Iterator

from tokenrig.config.machine import total_memory
from tokenrig.core.request_memory import CURRENT, Allowance, Pool


@functools.cache
def _pool(pid: int) -> Pool:
    """The child of a fork has none of its parent's requests, and so starts with an empty one."""
    return Pool(total_memory() // 4, setting=None)


@contextlib.contextmanager
def reply_allowance() -> Iterator[Allowance]:
    """For one request, on the library's thread. Engines charge it for what they buffer."""
    with contextlib.closing(Allowance(_pool(os.getpid()))) as allowance:
        token = CURRENT.set(allowance)
        try:
            yield allowance
        finally:
            CURRENT.reset(token)
