"""Reads safetensors files. The safetensors package can't give bf16 to numpy, hence our own."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenrig.core.errors import InvalidInput

_STORAGE: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
# The format's own limit.
_LONGEST_HEADER = 100_000_000
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """Reads `[start:stop]` of the first axis, so that no tensor is ever in memory whole."""
        storage, width = _STORAGE[self.dtype], math.prod(self.shape[1:])
        offset = self.offset + start * width * storage.itemsize
        values = np.fromfile(self.path, storage, (stop - start) * width, offset=offset)
        if self.dtype == "BF16":
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(-1, *self.shape[1:])


def read_index(path: Path) -> dict[str, StoredTensor]:
    damaged = InvalidInput(f"{path} is cut short, or is not safetensors. Fetch it again.")
    size = path.stat().st_size
    with path.open("rb") as file:
        length = file.read(8)
        if length == b"version ":
            raise InvalidInput(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.")
        data_start = 8 + int.from_bytes(length, "little")
        if data_start > min(size, _LONGEST_HEADER):
            raise damaged
        try:
            header = msgspec.json.decode(file.read(data_start - 8), type=dict[str, object])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise damaged from None
    tensors = {}
    for name, entry in entries.items():
        if entry.dtype not in _STORAGE:
            raise InvalidInput(
                f"{path} stores {name} as {entry.dtype}, which can't be converted. "
                "Use the unquantized model, or a GGUF version of it."
            )
        begin, end = entry.data_offsets
        expected = math.prod(entry.shape) * _STORAGE[entry.dtype].itemsize
        if end - begin != expected or data_start + end > size:
            raise damaged
        tensors[name] = StoredTensor(path, data_start + begin, entry.dtype, entry.shape)
    return tensors
