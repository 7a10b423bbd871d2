"""The compiled kernels as Python sees them. The structures are those of kernels/ops.h."""

import contextlib
import ctypes
import enum
import mmap
from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenrig.backends.backend import MOST_RANKED
from tokenrig.core.errors import Unavailable

Bytes = NDArray[np.uint8]

GROUP = STRIP = PAGE = 32
SPAN = 128
MAX_HEAD_SIZE = 256
MAX_QUERIES = 64
MAX_EXPERTS = 1024
MAX_CHUNK = 192
QUANTIZED_GROUP_BYTES = 48
# The floats after a head's values in a partial result of attention.
PARTIAL_EXTRA = 16
WEIGHT_TYPES = (
    "F32",
    "F16",
    "BF16",
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q4_K",
    "Q5_K",
    "Q6_K",
)

_CACHE_LINE = 64
_HUGE_PAGE = 2**21


class Epilogue(enum.IntEnum):
    STORE = 0
    ADD = 1
    SOFTCAP = 2
    SILU_GATED = 3
    GELU_GATED = 4


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Activations(Structure):
    _fields_ = [*_fields(c_void_p, "values groups"), ("width", c_int32)]


class Matrix(Structure):
    _fields_ = _fields(c_void_p, "data bias") + _fields(c_int32, "type strips inputs strip_bytes")


class KvCache(Structure):
    _fields_ = [
        ("pages", c_void_p),
        ("page_halves", c_int64),
        ("page_table", c_void_p),
        ("table_width", c_int32),
    ]


class Step(Structure):
    _fields_ = [
        *_fields(c_int32, "token_count output_count copy_count longest"),
        *_fields(c_void_p, "tokens copies"),
        ("cache", KvCache),
    ]


class Embed(Structure):
    _fields_ = [("table", Matrix), ("out", Activations), ("scale", c_float)]


class Rope(Structure):
    _fields_ = [*_fields(c_void_p, "frequencies table"), ("pairs", c_int32), ("gain", c_float)]


class Norm(Structure):
    _fields_ = [
        *_fields(Activations, "input out"),
        ("gains", c_void_p),
        ("epsilon", c_float),
        ("adds", c_int32),
    ]


class ExpertBatch(Structure):
    _fields_ = [("choices", c_void_p), *_fields(c_int32, "expert count")]


class Routing(Structure):
    _fields_ = [
        *_fields(Activations, "scores results out"),
        *_fields(c_int32, "experts used max_tokens batch_count"),
        *_fields(c_void_p, "weights choices counts batches"),
    ]


class Matmul(Structure):
    _fields_ = [
        *_fields(Activations, "input out"),
        ("parts", Matrix * 3),
        ("epilogue", c_int32),
        ("softcap", c_float),
        *_fields(c_void_p, "routing next"),
    ]


class Attention(Structure):
    _fields_ = [
        *_fields(Activations, "qkv out"),
        *_fields(c_void_p, "rope query_gains key_gains partials"),
        ("cache_offset", c_int64),
        *_fields(c_int32, "heads kv_heads head_size window interleaved"),
        *_fields(c_float, "epsilon scale"),
    ]


class RowSummary(Structure):
    _fields_ = [
        *_fields(c_int32, "ranked_count wants_normalizer"),
        *_fields(c_float, "inverse_temperature peak normalizer"),
        ("ranked", c_int32 * MOST_RANKED),
    ]


class Summarize(Structure):
    _fields_ = [
        ("logits", Activations),
        *_fields(c_void_p, "rows masses"),
        ("vocabulary_size", c_int32),
    ]


class Op(Structure):
    _fields_ = [*_fields(c_void_p, "kernel arguments"), ("outputs_only", c_int32)]


class Kernels(Protocol):
    """Tests have another implementation, which runs them under an emulator or a sanitizer."""

    def allocate(self, size: int) -> Bytes:
        """Zeroed memory that the kernels can reach. A large block takes none until it is used."""

    def address_of(self, kernel: str) -> int: ...

    def use_threads(self, count: int) -> None: ...

    def run(self, ops: int, count: int, step: int) -> None:
        """Takes the addresses of a list of `Op` and of a `Step`."""


class Library:
    """Kernels in this process. Other Python threads run while they do."""

    def __init__(self, path: str) -> None:
        self._library = library = ctypes.CDLL(path)
        library.pool_open.restype = c_void_p
        library.pool_close.argtypes = [c_void_p]
        library.pool_run.argtypes = [c_void_p, c_void_p, ctypes.c_int, c_void_p]
        self._pool: int | None = None

    def allocate(self, size: int) -> Bytes:
        if size < _HUGE_PAGE // 32:
            return _aligned(np.zeros(size + _CACHE_LINE, np.uint8), _CACHE_LINE)[:size]
        try:
            memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        except OSError as error:
            raise Unavailable(
                f"Cannot reserve {size >> 20} MiB: {error.strerror}. "
                "Lower --cache-tokens or --batch-tokens."
            ) from None
        if size >= _HUGE_PAGE:
            ask_for_huge_pages(memory)
        return _aligned(np.frombuffer(memory, np.uint8), _HUGE_PAGE)[:size]

    def address_of(self, kernel: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, f"{kernel}_kernel"))

    def use_threads(self, count: int) -> None:
        self.close()
        self._pool = self._library.pool_open(count)
        if self._pool is None:
            raise Unavailable(f"The system refused to start {count} threads. Lower --threads.")

    def run(self, ops: int, count: int, step: int) -> None:
        assert self._pool is not None
        self._library.pool_run(self._pool, ops, count, step)

    def close(self) -> None:
        if self._pool is not None:
            self._library.pool_close(self._pool)
            self._pool = None


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    """Only Linux has them, and not in every configuration."""
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def _aligned(memory: Bytes, alignment: int) -> Bytes:
    return memory[-memory.ctypes.data % alignment :]
