"""Measures a process's memory and CPU activity, and returns freed memory to the system."""

import asyncio
import ctypes
import gc
import os
import queue
import time
from typing import TypeVar

import psutil

T = TypeVar("T")

# How long a process must be idle before it releases memory.
_QUIET_S = 1
# Releasing less than this is not worth the page faults that it would cause in the next request.
_WORTH_RELEASING = 16 * 2**20


def resident_bytes(pid: int) -> int:
    try:
        size: int = psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0
    return size


def effort(pid: int) -> float | None:
    """Returns a number that grows between calls if the process has run meanwhile."""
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
            # Only glibc has malloc_trim, and only glibc needs it.
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(ctypes.c_size_t(0))
            self._settled = resident_bytes(os.getpid())

    def wait_for(self, inbox: "queue.SimpleQueue[T]") -> T:
        """Returns the next item. If the wait is long, releases memory meanwhile."""
        try:
            return inbox.get(timeout=_QUIET_S)
        except queue.Empty:
            self.release()
        return inbox.get()

    async def release_when_quiet(self) -> None:
        """Runs for ever, and releases memory whenever the process has hardly used the CPU."""
        while True:
            before = time.process_time()
            await asyncio.sleep(_QUIET_S)
            if time.process_time() - before < 0.02 * _QUIET_S:
                self.release()
