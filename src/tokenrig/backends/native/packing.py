"""Rearranges a GGUF file's tensors into the order in which the kernels read them.

The values stay the file's own: nothing is quantized again. The layout is the same for every
instruction set. A vector becomes floats. A matrix becomes *strips* of 32 outputs, the last one
padded with zeros, and within a strip everything is stored for the 32 outputs side by side:

- Floats: input after input.
- Quantized types: group after group of 32 inputs. A group has 8 *steps* of four unsigned values.
  With 8 bits, a step is a 32-bit word. With fewer, four words hold the low four bits of two steps
  each, and one or two more words hold the remaining bits. The group's scales and minimum follow.
- K types have a byte for each scale and minimum, and before every 8 groups a header with the f16
  factors that those are multiplied by.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenrig.backends.native.abi import GROUP, STRIP, Bytes
from tokenrig.models.gguf_file import Tensor

Words = NDArray[np.uint32]

# In a packed model's folder, beside the tokenizer if that is the GGUF file's own.
WEIGHTS = "weights.bin"

_ALIGNMENT = 128
# Small enough for the intermediate arrays to stay in the CPU's cache.
_SLAB_BYTES = 2**18
_NIBBLES, _ONES = np.uint32(0x0F0F0F0F), np.uint32(0x01010101)
_FLOATS: dict[str, Any] = {"F32": np.uint32, "F16": np.uint16, "BF16": np.uint16}


class _Blocks(NamedTuple):
    """GGUF's blocks taken apart. The first axis counts them, and the second their groups."""

    # The last axis is the 8 steps.
    steps: Words
    # The scales, and then the minimum: f16 as integers, or bytes.
    factors: NDArray[Any]
    header: NDArray[np.uint16] | None = None


def _words(blocks: Bytes, start: int, stop: int) -> Words:
    return np.ascontiguousarray(blocks[:, start:stop]).view(np.uint32)


def _halves(blocks: Bytes, start: int, stop: int) -> NDArray[np.uint16]:
    return np.ascontiguousarray(blocks[:, start:stop]).view(np.uint16)


def _split_nibbles(words: Words, run: int) -> Words:
    """Each `run` of words holds one run of steps in its low nibbles, and the next in its high."""
    words = words.reshape(len(words), -1, 1, run)
    steps: Words = np.concatenate([words, words >> 4], axis=2, dtype=np.uint32)
    steps &= _NIBBLES
    return steps.reshape(len(words), -1, 8)


def _q8_0(blocks: Bytes) -> _Blocks:
    steps = _words(blocks, 2, 34) ^ np.uint32(0x80808080)
    return _Blocks(steps[:, None], _halves(blocks, 0, 2)[:, None])


def _q4_or_q5(blocks: Bytes) -> _Blocks:
    """A scale, perhaps a minimum, perhaps 32 fifth bits, and 32 nibbles."""
    size = blocks.shape[1]
    steps = _split_nibbles(_words(blocks, size - 16, size), 4)
    if fifth := size >= 22:
        bits = np.unpackbits(blocks[:, size - 20 : size - 16], axis=1, bitorder="little")
        steps |= bits.view(np.uint32)[:, None] << 4
    return _Blocks(steps, _halves(blocks, 0, size - 16 - 4 * fifth)[:, None])


def _q4_k_or_q5_k(blocks: Bytes) -> _Blocks:
    """Two factors, 8 scales and 8 minimums of 6 bits, perhaps 256 fifth bits, and 256 nibbles."""
    size = blocks.shape[1]
    steps = _split_nibbles(_words(blocks, size - 128, size), 8)
    if size > 144:
        places = np.arange(8, dtype=np.uint32)[:, None]
        steps |= (_words(blocks, 16, 48)[:, None] >> places & _ONES) << 4
    first, rest = blocks[:, 4:12].reshape(-1, 2, 4), blocks[:, 12:16]
    later = np.stack([rest & 15, rest >> 4], axis=1) | first >> 6 << 4
    factors = np.concatenate([first & 63, later], axis=2).swapaxes(1, 2)
    # GGUF subtracts the minimums, and the kernels add them.
    return _Blocks(steps, factors, _halves(blocks, 0, 4) ^ np.array([0, 0x8000], np.uint16))


def _q6_k(blocks: Bytes) -> _Blocks:
    """256 nibbles, 256 pairs of high bits, a scale for every 16 values, and one factor."""
    steps = _split_nibbles(_words(blocks, 0, 128), 16)
    places = np.arange(0, 8, 2, dtype=np.uint32)[:, None]
    high = _words(blocks, 128, 192).reshape(-1, 2, 1, 8) >> places & 3 * _ONES
    steps |= high.reshape(-1, 8, 8) << 4
    return _Blocks(steps, blocks[:, 192:208].reshape(-1, 8, 2), _halves(blocks, 208, 210))


class _Format(NamedTuple):
    bits: int
    block_values: int
    block_bytes: int
    packed_bytes: int
    take_apart: Callable[[Bytes], _Blocks]


_QUANTIZED = {
    "Q8_0": _Format(8, 32, 34, 34, _q8_0),
    "Q4_0": _Format(4, 32, 18, 18, _q4_or_q5),
    "Q4_1": _Format(4, 32, 20, 20, _q4_or_q5),
    "Q5_0": _Format(5, 32, 22, 22, _q4_or_q5),
    "Q5_1": _Format(5, 32, 24, 24, _q4_or_q5),
    "Q4_K": _Format(4, 256, 144, 148, _q4_k_or_q5_k),
    "Q5_K": _Format(5, 256, 176, 180, _q4_k_or_q5_k),
    "Q6_K": _Format(6, 256, 210, 210, _q6_k),
}


def is_quantized(tensor: Tensor) -> bool:
    return tensor.type in _QUANTIZED


def strip_count(tensor: Tensor) -> int:
    """Counts a matrix's strips, or those of each expert if it has experts."""
    return -(-tensor.shape[-2] // STRIP)


def strip_bytes(tensor: Tensor) -> int:
    if (format := _QUANTIZED.get(tensor.type)) is None:
        return STRIP * tensor.shape[-1] * int(np.dtype(_FLOATS[tensor.type]).itemsize)
    return STRIP * tensor.shape[-1] // format.block_values * format.packed_bytes


def packed_bytes(tensor: Tensor) -> int:
    if len(tensor.shape) == 1:
        return 4 * tensor.shape[0]
    return math.prod(tensor.shape[:-2]) * strip_count(tensor) * strip_bytes(tensor)


class Layout(NamedTuple):
    offsets: dict[str, int]
    size: int


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    offsets, size = {}, 0
    for name, tensor in tensors.items():
        offsets[name] = size
        size += -(-packed_bytes(tensor) // _ALIGNMENT) * _ALIGNMENT
    return Layout(offsets, size)


def write_packed(
    tensors: Mapping[str, Tensor], target: Path, advance: Callable[[int, int], None]
) -> None:
    """`advance` is told the bytes written, and the bytes in all, after each tensor."""
    layout = layout_of(tensors)
    # Large writes let the system keep the file in huge pages.
    with target.open("wb", buffering=2**24) as file:
        for tensor in tensors.values():
            for piece in _pieces(tensor):
                file.write(piece.data)
            file.write(bytes(-file.tell() % _ALIGNMENT))
            advance(file.tell(), layout.size)
        assert file.tell() == layout.size


def read_vector(tensor: Tensor) -> NDArray[np.float32]:
    values = np.fromfile(tensor.path, _FLOATS[tensor.type], tensor.shape[0], offset=tensor.offset)
    if tensor.type == "BF16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.view(np.float16 if tensor.type == "F16" else np.float32).astype(np.float32)


def _pieces(tensor: Tensor) -> Iterator[NDArray[Any]]:
    if len(tensor.shape) == 1:
        yield read_vector(tensor)
        return
    outputs, row_bytes = tensor.shape[-2], tensor.nbytes // math.prod(tensor.shape[:-1])
    slab = max(1, _SLAB_BYTES // row_bytes // STRIP) * STRIP
    with Path(tensor.path).open("rb") as file:
        file.seek(tensor.offset)
        for _ in range(math.prod(tensor.shape[:-2])):
            for first in range(0, outputs, slab):
                count = min(slab, outputs - first)
                rows = np.zeros((count + -count % STRIP, row_bytes), np.uint8)
                file.readinto(rows[:count].data)
                yield _strips(tensor.type, rows)


def _strips(type: str, rows: Bytes) -> Bytes:
    strips = len(rows) // STRIP

    def side_by_side(values: NDArray[Any], *axes: int) -> Bytes:
        """From [row][...] to [strip][axes][the bytes of the rest, with the row innermost]."""
        moved = np.ascontiguousarray(values.reshape(strips, STRIP, -1).swapaxes(1, 2))
        return moved.view(np.uint8).reshape(strips, *axes, -1)

    if (format := _QUANTIZED.get(type)) is None:
        return side_by_side(rows.view(_FLOATS[type]))
    blocks = format.take_apart(rows.reshape(-1, format.block_bytes))
    count, groups = rows.shape[1] // format.block_bytes, format.block_values // GROUP
    steps = side_by_side(blocks.steps, count, groups, 8).view(np.uint32)
    planes = _planes(steps, format.bits).view(np.uint8).reshape(strips, count, groups, -1)
    packed = np.concatenate([planes, side_by_side(blocks.factors, count, groups)], axis=3)
    if blocks.header is None:
        return packed
    header = side_by_side(blocks.header, count)
    return np.concatenate([header, packed.reshape(strips, count, -1)], axis=2)


def _planes(steps: Words, bits: int) -> Words:
    """The last two axes are a group's steps and a strip's outputs."""
    if bits == 8:
        return steps
    low = steps & _NIBBLES
    planes = np.zeros((*steps.shape[:-2], bits, STRIP), np.uint32)
    planes[..., :4, :] = low[..., 0::2, :] | low[..., 1::2, :] << 4
    for step in range(8 if bits > 4 else 0):
        word, shift = divmod(step * (bits - 4), 8)
        planes[..., 4 + word, :] |= (steps[..., step, :] >> 4 & _NIBBLES) << shift
    return planes
