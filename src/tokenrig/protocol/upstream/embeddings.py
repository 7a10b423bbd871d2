"""Reads and checks the vectors in a remote's reply."""

import base64
import struct

import msgspec

from tokenrig.core.errors import unsupported
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Embedding
from tokenrig.protocol.chunks import GivenBody, GivenUsage, MalformedChunk, decode_reply
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream.failures import bad_reply, read_error


class _Vector(msgspec.Struct):
    embedding: str | list[float]
    index: int | None = None


class _Body(GivenBody):
    data: list[_Vector] | None = None


_DECODER = msgspec.json.Decoder(_Body, strict=False)


def read_vectors(data: bytes, request: Embedding, secrets: Secrets) -> Vectors:
    try:
        body = decode_reply(data, _DECODER)
    except MalformedChunk as error:
        raise bad_reply(secrets.quote(error.message)) from None
    if body.error or body.object == "error":
        raise read_error(None, data, secrets)
    given, count = body.data or [], len(request.inputs)
    rows = {i if item.index is None else item.index: _row(item) for i, item in enumerate(given)}
    if len(given) != count or rows.keys() != set(range(count)):
        raise bad_reply(f"The remote did not send one vector for each of the {count} inputs.")
    size, *others = set(map(len, rows.values()))
    if others or not size or size % 4:
        raise bad_reply("The remote's vectors are empty, or differ in length.")
    if request.dimensions not in (None, size // 4):
        raise unsupported("dimensions", f"The remote ignored it, and sent {size // 4}.")
    usage = body.usage or GivenUsage()
    tokens = usage.total_tokens if usage.prompt_tokens is None else usage.prompt_tokens
    return Vectors([rows[i] for i in range(count)], tokens if (tokens or 0) >= 0 else None)


def _row(item: _Vector) -> bytes:
    try:
        if isinstance(item.embedding, str):
            return base64.b64decode(item.embedding, validate=True)
        return struct.pack(f"<{len(item.embedding)}f", *item.embedding)
    except (ValueError, OverflowError):
        raise bad_reply("The remote sent a vector that is not float32.") from None
