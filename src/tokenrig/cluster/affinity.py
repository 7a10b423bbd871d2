"""Which cores a parent and its children run on. Only Linux lets a program say."""

import contextlib
import os
import sys

# Read before anything narrows it.
CORES = frozenset(os.sched_getaffinity(0) if sys.platform == "linux" else ())


def keep_off(core: int | None, pid: int = 0) -> None:
    """Lets the calling thread, or a new process, run anywhere but on `core`."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(pid, CORES - {core})
