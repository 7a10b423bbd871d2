"""Stored tensors as constants of a graph, compressed in the patterns that the CPU plugin fuses."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenrig.config.settings import Weights
from tokenrig.core.errors import InvalidInput
from tokenrig.models.convert.safetensors import StoredTensor
from tokenrig.models.openvino.library import Node, ops, ov

Rows = NDArray[np.float32]

_SLAB_VALUES = 2**22
_GROUP = 32


class Constants:
    """The values lie in `spill`, a file, so that a model needs no memory to be converted."""

    def __init__(
        self,
        stored: Mapping[str, StoredTensor],
        weights: Weights,
        spill: IO[bytes],
        advance: Callable[[int], None],
    ) -> None:
        self._stored = stored
        self._weights = weights
        self._spill = spill
        self._advance = advance
        self._mapped: list[NDArray[Any]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def rows(self, name: str) -> int:
        return self._stored[name].shape[0]

    def vector(self, name: str) -> Rows:
        return np.concatenate(list(self._slabs((name,))))

    def matrix(self, *names: str, vocabulary: bool = False) -> Node:
        """The rows of all of `names`, as f32."""
        shape = sum(map(self.rows, names)), self._stored[names[0]].shape[1]
        slabs, weights = self._slabs(names), self._weights
        # Four bits cost the most quality in the vocabulary's tables.
        if weights == "q4_0" and not vocabulary and shape[1] % _GROUP == 0:
            return ops.reshape(self._rounded(slabs, shape, 4, _GROUP), shape, False)
        if weights in ("q8_0", "q4_0"):
            return self._rounded(slabs, shape, 8, shape[1])
        narrowed = (_narrowed(rows, weights, names[0]) for rows in slabs)
        constant = self._constant(narrowed, shape, getattr(ov.Type, weights))
        if weights == "f32":
            return constant
        widened = ops.convert(constant, np.float32)
        # Without this mark it is folded into f32 at load.
        widened.get_rt_info()["decompression_0"] = ""
        return widened

    def _rounded(
        self, slabs: Iterator[Rows], shape: tuple[int, int], bits: int, group: int
    ) -> Node:
        """Each `group` values of a row share a scale and a zero point."""
        top, scales, zeros = 2**bits - 1, [], []

        def levels() -> Iterator[NDArray[np.uint8]]:
            for rows in slabs:
                groups = rows.reshape(-1, group)
                low = np.minimum(groups.min(axis=1, keepdims=True), 0)
                high = np.maximum(groups.max(axis=1, keepdims=True), 0)
                scale = np.maximum((high - low) / top, np.float32(1e-30))
                zero = np.rint(-low / scale)
                scales.append(scale)
                zeros.append(_packed(zero, 8))
                yield _packed(np.clip(np.rint(groups / scale) + zero, 0, top), bits)

        kind = ov.Type.u8 if bits == 8 else ov.Type.u4
        outer = shape[:1] if bits == 8 else (shape[0], shape[1] // group)
        values = self._constant(levels(), (*outer, group), kind)
        zero = self._constant(iter([_packed(np.concatenate(zeros), bits)]), (*outer, 1), kind)
        centred = ops.subtract(ops.convert(values, np.float32), ops.convert(zero, np.float32))
        return ops.multiply(centred, self._constant(iter(scales), (*outer, 1), ov.Type.f32))

    def _constant(self, parts: Iterator[NDArray[Any]], shape: tuple[int, ...], kind: Any) -> Node:
        start = self._spill.seek(-(-self._spill.seek(0, 2) // 64) * 64)
        size = sum(self._spill.write(part.tobytes()) for part in parts)
        self._spill.flush()
        mapped = np.memmap(self._spill, np.uint8, "r+", start, size)
        self._mapped.append(mapped)
        return ov.op.Constant(ov.Tensor(mapped, ov.Shape(shape), kind), shared_memory=True)

    def _slabs(self, names: tuple[str, ...]) -> Iterator[Rows]:
        for name in names:
            tensor = self._stored[name]
            step = max(1, _SLAB_VALUES // math.prod(tensor.shape[1:]))
            for start in range(0, tensor.shape[0], step):
                rows = tensor.rows(start, min(tensor.shape[0], start + step))
                if not np.isfinite(rows).all():
                    raise InvalidInput(f"{name} holds NaN or infinity. Fetch the model again.")
                yield rows
                self._advance(rows.size)


def _packed(levels: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    flat = levels.astype(np.uint8).ravel()
    if bits == 8:
        return flat
    flat = np.pad(flat, (0, len(flat) % 2))
    return (flat[::2] | flat[1::2] << 4).astype(np.uint8)


def _narrowed(rows: Rows, weights: Weights, name: str) -> NDArray[Any]:
    if weights == "bf16":
        bits = rows.view(np.uint32)
        # To the nearest, and ties to even.
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    if weights == "f16" and np.abs(rows).max() > np.finfo(np.float16).max:
        raise InvalidInput(f"{name} overflows f16. Use --weights bf16.")
    return rows.astype(np.float16) if weights == "f16" else rows
