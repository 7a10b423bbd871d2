"""Reads and decompresses a request's body, within the limits on its size, time and memory.

Large bodies are parsed on a thread, so that other requests don't wait for them.
"""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from starlette.requests import Request

from tokenrig.core.errors import InvalidInput, TooLarge, error_with_status
from tokenrig.core.large_requests import BODY_BYTES, off_loop_if_large
from tokenrig.core.limits import Limits
from tokenrig.core.request_memory import CURRENT
from tokenrig.protocol.body import B, BodyDecoder, Decoded

# A few bytes can stand for gigabytes. The caller sees each piece before the next one is made.
_PIECE_BYTES = 2**18
# What follows a frame's end is copied, so the input is fed in slices.
_SLICE_BYTES = 2**14
# Empty frames and blocks yield nothing, so no limit on the content would ever end them. Input may
# exceed twice its output by this much, where starting a frame counts as `_FRAME_BYTES` of it.
_MOST_PADDING_BYTES = 2**20
_FRAME_BYTES = 512

# For estimating a body's memory: its text is parsed, passed on, and parsed again by a worker.
_COPIES = 4
_ITEM_BYTES, _VALUE_BYTES = 200, 32
# A body that arrives more slowly than this times out, so a trickle can't hold memory for ever.
_MIN_BYTES_PER_S = 2**14
_REMEDY = "Send less"


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class _Frame(Protocol):
    """Decompresses one zstd frame, or one gzip member."""

    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _GzipMember:
    """zlib hands back the input that it had no room for, whereas zstd keeps it."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(16 + zlib.MAX_WBITS)

    @property
    def eof(self) -> bool:
        return self._zlib.eof

    @property
    def unused_data(self) -> bytes:
        return self._zlib.unused_data

    def decompress(self, data: bytes, max_length: int) -> bytes:
        return self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)


_CODINGS: dict[str, Callable[[], _Frame]] = {
    "gzip": _GzipMember,
    "x-gzip": _GzipMember,
    "zstd": zstd.ZstdDecompressor,
}


def decoded(parts: AsyncIterator[bytes], headers: Sequence[str]) -> AsyncIterator[bytes]:
    """`headers` are the values of Content-Encoding. The caller must limit the size."""
    named = (name.strip().lower() for header in headers for name in header.split(","))
    coding = ", ".join(name for name in named if name not in ("", "identity"))
    if not coding:
        return parts
    if coding not in _CODINGS:
        raise error_with_status(
            415,
            f"The Content-Encoding '{coding[:80]}' is not supported. Compress the body once, with "
            "gzip or zstd, or not at all.",
            code="unsupported_content_encoding",
        )
    return _decompressed(parts, coding)


async def _decompressed(parts: AsyncIterator[bytes], coding: str) -> AsyncIterator[bytes]:
    frame: _Frame | None = None
    padding = 0
    async for data in _sliced(parts):
        padding += len(data)
        # A full piece means that the frame may have more to give without further input.
        has_more = False
        while data or has_more:
            if frame is None:
                frame, padding = _CODINGS[coding](), padding + _FRAME_BYTES
            try:
                piece = frame.decompress(data, _PIECE_BYTES)
            except (zlib.error, zstd.ZstdError) as error:
                raise _invalid(coding, str(error).rpartition(": ")[2].lower()) from None
            data, has_more = b"", len(piece) == _PIECE_BYTES
            if frame.eof:
                data, has_more, frame = frame.unused_data, False, None
            if (padding := padding - 2 * len(piece)) > _MOST_PADDING_BYTES:
                raise _invalid(coding, "it is far larger than its content")
            if piece:
                yield piece
            await asyncio.sleep(0)
    if frame is not None:
        raise _invalid(coding, "it ends early")


async def _sliced(parts: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for part in parts:
        for start in range(0, len(part), _SLICE_BYTES):
            yield part[start : start + _SLICE_BYTES]


def _invalid(coding: str, cause: str) -> InvalidInput:
    return InvalidInput(
        f"The body can't be read as {coding}: {cause}. Compress it again, or send it as it is, "
        "without a Content-Encoding."
    )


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
        CURRENT.get().take(await off_loop_if_large(lambda: self._parsed_size(data)), _REMEDY)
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
        size, parts, memory = 0, [], CURRENT.get()
        async for part in arriving(request, self._limits.client_seconds):
            self._check_size(size := size + len(part))
            memory.take(_COPIES * len(part), _REMEDY)
            parts.append(part)
        return b"".join(parts)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.body_bytes):
            raise TooLarge(
                f"The body is larger than {limit} bytes. Send less, or raise body_bytes under "
                "[limits]."
            )


def arriving(request: Request, timeout_s: float) -> AsyncIterator[bytes]:
    """The body's parts, decompressed. It is refused if it pauses for that long, or trickles."""
    return decoded(_as_sent(request, timeout_s), request.headers.getlist("content-encoding"))


async def _as_sent(request: Request, timeout_s: float) -> AsyncIterator[bytes]:
    now = asyncio.get_running_loop().time
    earned, parts = now(), request.stream()
    while True:
        try:
            async with asyncio.timeout_at(min(now(), earned) + timeout_s):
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
        earned += len(part) / _MIN_BYTES_PER_S
        yield part


def count_items(document: bytes, most: int) -> int:
    """Counts strings, arrays and objects without parsing. A count up to `most` may be too high."""
    rough = document.count(b'"') // 2 + document.count(b"[") + document.count(b"{")
    if rough <= most:
        return rough
    plain = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := plain.count(b'"') // 2) > most:
        return strings
    outside = b"".join(plain.split(b'"')[::2])
    return strings + outside.count(b"[") + outside.count(b"{")
