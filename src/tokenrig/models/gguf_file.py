"""Reads a GGUF file's metadata and list of tensors, and checks them against the file's size.

The gguf package would bring numpy into the server's process, and takes seconds over a vocabulary.
"""

import itertools
import math
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenrig.core.errors import InvalidInput
from tokenrig.models.selection import gguf_parts

# Each of ggml's type numbers: its name, the values in a block, and the bytes of a block.
_TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}
# The struct module's code for each type of number in the metadata.
_NUMBER_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Longer lists are vocabularies. Shorter ones have a value for each layer.
_LONGEST_LIST = 1024
_DEFAULT_ALIGNMENT = 32

# These limits are far above any real model's values. They bound the time and memory that a corrupt
# count can cost.
_MAX_HEADER_BYTES = 2**27
_MAX_ARRAY_LENGTH = 2**22
_MAX_KEYS = 2**13
_MAX_TENSORS = 2**18
_MAX_DIMENSION = 2**31 - 1


@dataclass(frozen=True)
class Tensor:
    name: str
    # ggml's name, such as "Q8_0". One that we don't know reads "type 77", and has no `nbytes`.
    type: str
    # In numpy's order: outputs first.
    shape: tuple[int, ...]
    path: str
    # From the start of the file at `path`.
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Array:
    """A list of strings, or a long list of numbers. It stays in the file until it is read."""

    key: str
    path: str
    offset: int
    item_type: int
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self) -> list[Any]:
        with _open(self.path, self.offset) as cursor:
            if self.item_type != _STRING:
                return cursor.numbers(self.item_type, self.length)
            try:
                return [cursor.string_bytes().decode() for _ in range(self.length)]
            except UnicodeDecodeError:
                raise damaged(self.path, f"{self.key} holds text that is not UTF-8") from None


@dataclass(frozen=True)
class GgufFile:
    # For a split model, this is the first part, which holds the metadata.
    path: str
    paths: list[str]
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_gguf(path: str) -> GgufFile:
    """Reads a model, given its file or any part of it. Checks that each tensor fits its file."""
    parts = [_read_part(part) for part in gguf_parts(path)]
    first = parts[0]
    tensors: dict[str, Tensor] = {}
    for number, part in enumerate(parts):
        _check_part_number(part, number, len(parts))
        if repeated := tensors.keys() & part.tensors.keys():
            raise _mismatched(part.path, f"an earlier part also holds the tensor {min(repeated)!r}")
        tensors |= part.tensors
    for part in parts if len(parts) > 1 else ():
        expected = part.metadata.get("split.tensors.count", len(tensors))
        if expected != len(tensors):
            cause = f"it counts {expected} tensors, and the parts hold {len(tensors)}"
            raise _mismatched(part.path, cause)
    return GgufFile(first.path, [part.path for part in parts], first.metadata, tensors)


def damaged(path: str, cause: str) -> InvalidInput:
    return InvalidInput(f"{path} is damaged: {cause}. Fetch or convert it again.")


def _cut_short(path: str, cause: str) -> InvalidInput:
    return InvalidInput(f"{path} is cut short or damaged: {cause}. Fetch it again.")


def _mismatched(path: str, cause: str) -> InvalidInput:
    return InvalidInput(
        f"{path} does not fit the split model's other parts: {cause}. Fetch all the parts again "
        "into one folder, and keep their names, which end like -00001-of-00002.gguf."
    )


def _check_part_number(part: GgufFile, number: int, count: int) -> None:
    # A file that was merged from parts has a count of 0.
    stated = (part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1)
    if stated != (number, count):
        cause = f"it has split.no = {stated[0]} and split.count = {stated[1]}"
        raise _mismatched(part.path, f"{cause}, but is named as part {number + 1} of {count}")


def _read_part(path: str) -> GgufFile:
    with _open(path) as cursor:
        _check_format(cursor)
        tensor_count = cursor.count("tensors", _MAX_TENSORS, least_bytes=24)
        metadata: dict[str, Any] = {}
        for _ in range(cursor.count("metadata keys", _MAX_KEYS, least_bytes=13)):
            key = cursor.name()
            if key in metadata:
                raise damaged(path, f"it has the key {key!r} twice")
            metadata[key] = cursor.value(key)
        entries = [_read_tensor_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
        raise damaged(path, "general.alignment is not a power of two from 8 up")
    data_start = cursor.position + -cursor.position % alignment
    tensors: dict[str, Tensor] = {}
    for name, type_name, shape, offset, nbytes in entries:
        if name in tensors:
            raise damaged(path, f"it has the tensor {name!r} twice")
        if offset % alignment:
            raise damaged(path, f"the tensor {name!r} is not aligned to {alignment} bytes")
        if (end := data_start + offset + nbytes) > cursor.file_size:
            cause = f"it has {cursor.file_size:,} bytes, and the tensor {name!r} ends at {end:,}"
            raise _cut_short(path, cause)
        tensors[name] = Tensor(name, type_name, shape, path, data_start + offset, nbytes)
    for before, after in itertools.pairwise(sorted(tensors.values(), key=lambda t: t.offset)):
        if before.offset + max(before.nbytes, 1) > after.offset:
            raise damaged(path, f"the tensors {before.name!r} and {after.name!r} overlap")
    return GgufFile(path, [path], metadata, tensors)


def _check_format(cursor: "_Cursor") -> None:
    path, magic = cursor.path, cursor.take(4)
    if magic == b"vers":
        raise InvalidInput(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.")
    if magic != b"GGUF":
        raise InvalidInput(f"{path} is damaged, or is not a GGUF file. Fetch it again.")
    version = cursor.number("I")
    if version in (2 << 24, 3 << 24):
        raise InvalidInput(f"{path} is for big-endian machines. Fetch a little-endian version.")
    if version not in (2, 3):
        raise InvalidInput(
            f"{path} is GGUF version {version}, and only 2 and 3 can be read. "
            "Fetch another version of the model, or convert it again."
        )


def _read_tensor_entry(cursor: "_Cursor") -> tuple[str, str, tuple[int, ...], int, int]:
    """A tensor's name, type, shape, offset from the start of the data, and size in bytes."""
    name, rank = cursor.name(), cursor.number("I")
    if rank > 4:
        raise damaged(cursor.path, f"the tensor {name!r} has {rank} dimensions")
    # The file lists the innermost dimension first, and none for a single number.
    shape = tuple(reversed([cursor.number("Q") for _ in range(rank)])) or (1,)
    if not all(0 < size <= _MAX_DIMENSION for size in shape):
        raise damaged(cursor.path, f"the tensor {name!r} has the shape {shape}")
    type_number, offset = cursor.number("I"), cursor.number("Q")
    type_name, block, block_bytes = _TENSOR_TYPES.get(type_number, (f"type {type_number}", 1, 0))
    if shape[-1] % block:
        cause = f"has rows of {shape[-1]} values, and {type_name} needs whole blocks of {block}"
        raise damaged(cursor.path, f"the tensor {name!r} {cause}")
    return name, type_name, shape, offset, math.prod(shape) // block * block_bytes


@contextmanager
def _open(path: str, position: int = 0) -> Iterator["_Cursor"]:
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size == 0:
                raise _cut_short(path, "it is empty")
            length = min(size, _MAX_HEADER_BYTES)
            with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as data:
                yield _Cursor(path, data, size, position)
    except OSError as error:
        raise InvalidInput(
            f"Cannot read {path}: {error.strerror}. Check the path, or fetch the model again."
        ) from None


class _Cursor:
    """Reads the header's values in order, and never beyond its end."""

    def __init__(self, path: str, data: mmap.mmap, file_size: int, position: int) -> None:
        self.path = path
        self.file_size = file_size
        self.position = position
        self._data = data

    def value(self, key: str) -> Any:
        value_type = self.number("I")
        if value_type == _STRING:
            return self.string_bytes().decode(errors="replace")
        if value_type != _ARRAY:
            return self.number(self._code(value_type))
        item_type = self.number("I")
        size = _LENGTH.size if item_type == _STRING else struct.calcsize(self._code(item_type))
        length = self.count(f"items in {key!r}", _MAX_ARRAY_LENGTH, least_bytes=size)
        array = Array(key, self.path, self.position, item_type, length)
        if item_type == _STRING:
            self._skip_strings(length)
        elif length > _LONGEST_LIST:
            self._skip(length * size)
        else:
            return self.numbers(item_type, length)
        return array

    def count(self, what: str, limit: int, *, least_bytes: int) -> int:
        """Reads how many items follow, each of which takes at least `least_bytes`."""
        count: int = self.number("Q")
        if count * least_bytes > self.file_size - self.position:
            raise _cut_short(self.path, f"it lists {count:,} {what}, more than it can hold")
        if count > limit:
            raise damaged(self.path, f"it lists {count:,} {what}, and the limit is {limit:,}")
        return count

    def name(self) -> str:
        name = self.string_bytes()
        if not 0 < len(name) <= 1024:
            raise damaged(self.path, f"a key or tensor has a name of {len(name):,} bytes")
        return name.decode(errors="replace")

    def string_bytes(self) -> bytes:
        return self.take(_LENGTH.unpack_from(self._data, self._skip(_LENGTH.size))[0])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def numbers(self, item_type: int, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{self._code(item_type)}")
        return list(layout.unpack(self.take(layout.size)))

    def take(self, size: int) -> bytes:
        return self._data[self._skip(size) : self.position]

    def _code(self, value_type: int) -> str:
        if value_type not in _NUMBER_CODES:
            raise damaged(self.path, f"its metadata holds a value of the unknown type {value_type}")
        return _NUMBER_CODES[value_type]

    def _skip_strings(self, count: int) -> None:
        # Nearly all of the reading time is spent here, so the loop calls no method of ours.
        data, position, unpack = self._data, self.position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                position += 8 + unpack(data, position)[0]
        except (struct.error, OverflowError):
            position += 8  # The length that could not be read. Skipping it reports the error.
        self._skip(position - self.position)

    def _skip(self, size: int) -> int:
        """Returns the position before the skip."""
        start, self.position = self.position, self.position + size
        if self.position > self.file_size:
            raise _cut_short(self.path, f"its header runs past its {self.file_size:,} bytes")
        if self.position > len(self._data):
            raise damaged(self.path, f"its header runs past {_MAX_HEADER_BYTES >> 20} MiB")
        return start
