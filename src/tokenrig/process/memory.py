"""How much memory a process holds, and giving freed memory back to the system."""

import asyncio
import ctypes
import gc
import os
import queue
import time
from typing import TypeVar

import psutil

T = TypeVar("T")

# How long a process has nothing to do before it tidies up.
_QUIET_S = 1
# Less growth is not worth the page faults that the next request would pay for it.
_WORTH_RELEASING = 16 * 2**20


def resident_bytes(pid: int) -> int:
    try:
        size: int = psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0
    return size


def effort(pid: int) -> float | None:
    """Grows from one call to the next if the process has run in between."""
    try:
        process = psutil.Process(pid)
        return float(sum(process.cpu_times()) + sum(process.num_ctx_switches()))
    except psutil.Error:
        return None


class Heap:
    def __init__(self) -> None:
        self._settled = resident_bytes(os.getpid())

    def release(self) -> None:
        """Does nothing unless the process has grown since the last time."""
        if resident_bytes(os.getpid()) - self._settled >= _WORTH_RELEASING:
            gc.collect()
            # Only glibc has it, and needs it.
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(ctypes.c_size_t(0))
            self._settled = resident_bytes(os.getpid())

    def wait_for(self, inbox: "queue.SimpleQueue[T]") -> T:
        """The next item. Memory is released meanwhile, if it is long in coming."""
        try:
            return inbox.get(timeout=_QUIET_S)
        except queue.Empty:
            self.release()
        return inbox.get()

    async def release_when_quiet(self) -> None:
        """Never returns. A process is quiet if it has hardly used the CPU."""
        while True:
            before = time.process_time()
            await asyncio.sleep(_QUIET_S)
            if time.process_time() - before < 0.02 * _QUIET_S:
                self.release()
