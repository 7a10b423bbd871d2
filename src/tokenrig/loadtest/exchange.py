"""One request as the sender saw it: bytes, and when they came. Nothing in it is interpreted."""

from array import array
from collections.abc import Iterator
from typing import Literal

import msgspec

MS = 1_000_000
SECOND = 1_000_000_000

# Why a reply did not arrive whole.
Cause = Literal[
    "connect",
    "tls",
    "client_resources",
    "closed_early",
    "timeout",
    "stalled",
    "malformed_reply",
    "reply_too_large",
    "cancelled",
]


class Fault(msgspec.Struct, frozen=True, array_like=True):
    cause: Cause
    detail: str


class Exchange(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Times are nanoseconds on the monotonic clock."""

    started: int
    ended: int
    # How long its connection took to open, for the first request on that connection.
    connect: int | None = None
    status: int | None = None
    # Names are in lower case.
    headers: dict[bytes, bytes] = {}
    body: bytes = b""
    # Two native int64 for each read: its time, and the length of `body` after it.
    stamps: bytes = b""
    fault: Fault | None = None

    def header(self, name: str) -> str:
        return self.headers.get(name.encode(), b"").decode("latin-1").strip()

    def reads(self) -> Iterator[tuple[int, bytes]]:
        stamps = array("q", self.stamps)
        start = 0
        for time, end in zip(stamps[::2], stamps[1::2], strict=True):
            yield time, self.body[start:end]
            start = end

    @property
    def accepted(self) -> bool:
        """Whether the server took the request. A web page is what a wrong URL answers with."""
        succeeded = self.status is not None and 200 <= self.status < 300
        return succeeded and "text/html" not in self.header("content-type").lower()
