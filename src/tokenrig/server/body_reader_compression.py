"""Undoes a request's `Content-Encoding`, a small piece at a time."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from tokenrig.core.errors import InvalidInput, error_with_status

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A few bytes can stand for gigabytes. The caller sees each piece before the next one is made.
_PIECE_BYTES = 2**18
# What follows a frame's end is copied, so the input is fed in slices.
_SLICE_BYTES = 2**14
# Empty frames and blocks yield nothing, so no limit on the content would ever end them. Input may
# exceed twice its output by this much, where starting a frame counts as `_FRAME_BYTES` of it.
_MOST_PADDING_BYTES = 2**20
_FRAME_BYTES = 512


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
