"""Reads a request's body, within its limits of size, time and memory, and keeps nobody waiting."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request

from tokenrig.core.errors import InvalidInput, TooLarge, error_with_status
from tokenrig.core.large_requests import BODY_BYTES, off_loop_if_large
from tokenrig.core.limits import Limits
from tokenrig.core.request_memory import CURRENT
from tokenrig.protocol.body import B, BodyDecoder, Decoded
from tokenrig.server.body_reader_compression import decoded

# What a body becomes: its text is parsed, passed on, and parsed again by a worker.
_COPIES = 4
_ITEM_BYTES, _VALUE_BYTES = 200, 32
# Each so many bytes earn a body one more second, so a trickle can't hold memory for ever.
_SLOWEST = 2**14
_LESS = "Send less"


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._decoder = BodyDecoder(limits.json_depth)

    async def read(self, request: Request, shape: type[B]) -> Decoded[B]:
        data = await self._bytes(request)
        return await off_loop_if_large(lambda: self._decoder.decode(data, shape))

    async def read_object(self, request: Request) -> dict[str, Any]:
        data = await self._bytes(request)
        return await off_loop_if_large(lambda: self._decoder.read_object(data))

    async def _bytes(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        data = await self._receive(request)
        BODY_BYTES.set(len(data))
        CURRENT.get().take(await off_loop_if_large(lambda: self._parsed_size(data)), _LESS)
        return data

    def _parsed_size(self, data: bytes) -> int:
        most = self._limits.json_items
        if (items := count_items(data, most)) > most:
            raise InvalidInput(
                f"The body has more than {most} strings, arrays and objects. Send fewer, or raise "
                "json_items under [limits]."
            )
        return items * _ITEM_BYTES + data.count(b",") * _VALUE_BYTES

    async def _receive(self, request: Request) -> bytes:
        size, parts, allowance = 0, [], CURRENT.get()
        async for part in arriving(request, self._limits.client_seconds):
            self._check_size(size := size + len(part))
            allowance.take(_COPIES * len(part), _LESS)
            parts.append(part)
        return b"".join(parts)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.body_bytes):
            raise TooLarge(
                f"The body is larger than {limit} bytes. Send less, or raise body_bytes under "
                "[limits]."
            )


def arriving(request: Request, patience_s: float) -> AsyncIterator[bytes]:
    """The body's parts, decompressed. It is refused if it pauses for that long, or trickles."""
    return decoded(_as_sent(request, patience_s), request.headers.getlist("content-encoding"))


async def _as_sent(request: Request, patience_s: float) -> AsyncIterator[bytes]:
    now = asyncio.get_running_loop().time
    earned, parts = now(), request.stream()
    while True:
        try:
            async with asyncio.timeout_at(min(now(), earned) + patience_s):
                part = await anext(parts, b"")
        except TimeoutError:
            raise error_with_status(
                408,
                "The body stopped coming, or came too slowly. Check its Content-Length, or raise "
                "client_seconds under [limits].",
                code="request_timeout",
            ) from None
        if not part:
            return
        earned += len(part) / _SLOWEST
        yield part


def count_items(document: bytes, most: int) -> int:
    """JSON's strings, arrays and objects, unparsed. Up to `most`, it may count too many."""
    rough = document.count(b'"') // 2 + document.count(b"[") + document.count(b"{")
    if rough <= most:
        return rough
    plain = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := plain.count(b'"') // 2) > most:
        return strings
    outside = b"".join(plain.split(b'"')[::2])
    return strings + outside.count(b"[") + outside.count(b"{")
