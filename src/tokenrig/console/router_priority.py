"""Lets pages give way to the streams being served, and to load tests. Only Linux is told.

Niceness can't be taken back, and children inherit their thread's. So only the threads that make
pages are lowered, and runs must be started from others, in sessions of their own.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from starlette.concurrency import run_in_threadpool

T = TypeVar("T")

# A quarter of a contested core. With a tenth, a login took seconds on a busy machine.
_NICENESS = 5


def lower_session() -> None:
    """With autogroups, a thread's niceness counts only against others of its session."""
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICENESS))


async def in_lowered_thread(work: Callable[..., T], /, *values: object, **named: object) -> T:
    return await run_in_threadpool(_lowered, partial(work, *values, **named))


def _lowered(work: Callable[[], T]) -> T:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
    return work()
