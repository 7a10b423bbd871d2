"""Sets the CPU affinity of a parent and its children. This works only on Linux."""

import contextlib
import os
import sys
from collections.abc import Collection
from pathlib import Path

# Read at import, before anything narrows the affinity.
CORES = frozenset(os.sched_getaffinity(0) if sys.platform == "linux" else ())


def exclude_core(core: int | None, pid: int = 0) -> None:
    """Lets the calling thread, or a new process, run anywhere but on `core`."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(pid, CORES - {core})


class Bindings:
    """Frees this process's threads from the cores that they are bound to, and binds them again."""

    def __init__(self) -> None:
        self._before: dict[int, set[int]] = {}

    def spread(self, cores: Collection[int]) -> None:
        """Lets every thread run on `cores`. If that is empty, restores each thread's affinity."""
        if sys.platform == "linux":
            for thread in (int(task.name) for task in Path("/proc/self/task").iterdir()):
                with contextlib.suppress(OSError):
                    own = self._before.setdefault(thread, os.sched_getaffinity(thread))
                    os.sched_setaffinity(thread, cores or own)
