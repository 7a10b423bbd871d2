"""`/v1/embeddings`: its request, and its reply."""

import base64
import math
import struct
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput, error_with_status
from tokenrig.core.events import Vectors
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Embedding, RawText
from tokenrig.protocol.body import Body
from tokenrig.protocol.extensions import EMBEDDING_FIELDS
from tokenrig.protocol.options import ModelName, TextsOrTokens, check_limit, texts_or_tokens

Encoding = Literal["float", "base64"]

# The bytes of vectors in one piece of a reply. Writing them as floats takes a few milliseconds.
_PIECE_BYTES = 2**16


class EmbeddingRequest(Body, kw_only=True, frozen=True):
    hints: ClassVar = EMBEDDING_FIELDS | {"user"}

    model: ModelName = None
    input: TextsOrTokens
    encoding_format: Encoding = "float"
    dimensions: Annotated[int, Meta(ge=1, lt=2**31)] | None = None

    def embedding(self, limits: Limits, extra: dict[str, Any]) -> Embedding:
        inputs = texts_or_tokens(self.input, "input")
        check_limit("input", len(inputs), limits, "embedding_inputs")
        for i, item in enumerate(inputs):
            if not (item.text if isinstance(item, RawText) else item.ids):
                raise InvalidInput(f"Input {i} is empty. Leave it out.", param="input")
        return Embedding(inputs, self.dimensions, extra)


class Vector(msgspec.Struct):
    object: Literal["embedding"]
    index: int
    embedding: Annotated[
        tuple[float, ...] | str, Meta(description="As base64, it is little-endian float32.")
    ]


class EmbeddingUsage(msgspec.Struct):
    """The counts are null if a remote did not report them."""

    prompt_tokens: int | None
    total_tokens: int | None


class EmbeddingList(msgspec.Struct):
    object: Literal["list"]
    data: list[Vector]
    model: str
    usage: EmbeddingUsage


def encode_vectors(model: str, vectors: Vectors, encoding: Encoding) -> Iterator[bytes]:
    """An `EmbeddingList` in pieces, since a large one takes over a second to write."""
    for index, row in enumerate(vectors.rows):
        if not _is_finite(row):
            raise error_with_status(502, f"{model} gave input {index} a vector that is not finite.")
    return _pieces(model, vectors, encoding)


def _pieces(model: str, vectors: Vectors, encoding: Encoding) -> Iterator[bytes]:
    usage = EmbeddingUsage(vectors.input_tokens, vectors.input_tokens)
    head, _, tail = msgspec.json.encode(EmbeddingList("list", [], model, usage)).partition(b"[]")
    parts, size = [head, b"["], 0
    for index, row in enumerate(vectors.rows):
        if size >= _PIECE_BYTES:
            yield b"".join(parts)
            parts, size = [], 0
        vector = Vector("embedding", index, _encoded(row, encoding))
        parts += [b"," if index else b"", msgspec.json.encode(vector)]
        size += len(row)
    yield b"".join([*parts, b"]", tail])


def _is_finite(row: bytes) -> bool:
    # Only a number whose last byte has these bits can be infinite or NaN.
    tops = row[3::4]
    return (0x7F not in tops and 0xFF not in tops) or all(map(math.isfinite, _floats(row)))


def _floats(row: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(row) // 4}f", row)


def _encoded(row: bytes, encoding: Encoding) -> tuple[float, ...] | str:
    return base64.b64encode(row).decode() if encoding == "base64" else _floats(row)
