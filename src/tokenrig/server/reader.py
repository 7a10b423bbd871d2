"""Reads a request's body, within its limits of size, time and memory."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request

from tokenrig.core.allowance import CURRENT
from tokenrig.core.errors import InvalidInput, TooLarge, error_with_status
from tokenrig.core.limits import Limits
from tokenrig.wire.body import B, BodyDecoder, Decoded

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
        return self._decoder.decode(await self._bytes(request), shape)

    async def read_object(self, request: Request) -> dict[str, Any]:
        return self._decoder.read_object(await self._bytes(request))

    async def _bytes(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise InvalidInput("The body is compressed. Send it without a Content-Encoding.")
        self._check_size(int(request.headers.get("content-length", 0)))
        data = await self._receive(request)
        most = self._limits.json_items
        if (items := count_items(data, most)) > most:
            raise InvalidInput(
                f"The body has more than {most} strings, arrays and objects. Send fewer, or raise "
                "json_items under [limits]."
            )
        CURRENT.get().take(items * _ITEM_BYTES + data.count(b",") * _VALUE_BYTES, _LESS)
        return data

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


async def arriving(request: Request, patience_s: float) -> AsyncIterator[bytes]:
    """The body's parts. It is refused if it pauses for that long, or trickles."""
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
