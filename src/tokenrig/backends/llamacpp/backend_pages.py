"""Huge pages. A CPU reads every weight for each token, and does so faster from them.

glibc asks for them in a worker, because of its environment.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenrig.config.machine import available_memory
from tokenrig.models.selection import gguf_parts

_MODES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42


def is_worth_copying(gguf: Path) -> bool:
    """A mapped file gets no huge pages. But the system can drop its pages, and not a copy's."""
    try:
        offered = "[never]" not in _MODES.read_text()
        size = sum(gguf.with_name(name).stat().st_size for name in gguf_parts(gguf.name))
    except OSError:
        return False
    return offered and size < available_memory() / 3


@contextlib.contextmanager
def small_pages() -> Iterator[None]:
    """For the cache, which gains no speed from huge pages and can be slower to clear in them."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    if prctl is None or prctl(_PR_GET_THP_DISABLE, *_arguments(0)) != 0:
        yield
        return
    prctl(_PR_SET_THP_DISABLE, *_arguments(1))
    try:
        yield
    finally:
        prctl(_PR_SET_THP_DISABLE, *_arguments(0))


def _arguments(first: int) -> list[ctypes.c_ulong]:
    return [ctypes.c_ulong(value) for value in (first, 0, 0, 0)]
