"""The raw record of one request: its bytes and their arrival times, not yet parsed."""

import re
from array import array
from collections.abc import Iterator
from typing import Literal

import msgspec

from tokenrig.protocol.secrets import Secrets, hide_in_reply

MS = 1_000_000
SECOND = 1_000_000_000
# A successful stream of the Responses API has `"error": null` from its first event on.
_ERROR = re.compile(rb'"error"(?!\s*:\s*null)')

# The tester ran out of files, ports or memory, which says nothing of the server.
CLIENT_RESOURCES = "client_resources"

# Why a reply did not arrive whole.
Cause = Literal[
    "connect",
    "tls",
    "proxy",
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
        stamps = array("q", self.stamps).tolist()
        ends = stamps[1::2]
        parts = map(self.body.__getitem__, map(slice, [0, *ends], ends))
        return zip(stamps[::2], parts, strict=True)

    @property
    def first_read(self) -> int | None:
        return array("q", self.stamps[:8])[0] if self.stamps else None

    @property
    def accepted(self) -> bool:
        """Whether the server accepted the request. A web page means that the URL is wrong."""
        succeeded = self.status is not None and 200 <= self.status < 300
        return succeeded and "text/html" not in self.header("content-type").lower()

    def without(self, secrets: Secrets) -> "Exchange":
        if not (secrets.unmistakable or secrets.others):
            return self
        body = hide_in_reply(secrets, self.body)
        # In an accepted reply, secrets that could be ordinary words are hidden only from the first
        # error on.
        error = 0
        if self.accepted and secrets.others:
            error = found.start() if (found := _ERROR.search(body)) else -1
        if secrets.others and error >= 0:
            body = body[:error] + secrets.hide(body[error:])
        headers = {
            name: value if name == b"content-type" else secrets.hide(value)
            for name, value in self.headers.items()
        }
        return msgspec.structs.replace(self, body=body, headers=headers)


class Sent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An exchange and its place in a run. Spools outlive a crash: add fields at the end only."""

    level: int
    warmup: bool
    number: int
    user: int
    turn: int
    # When the run began, when the request was due (open loop only), and when its sender began to
    # handle it.
    origin: int
    due: int | None
    asked: int
    max_tokens: int | None
    body: bytes
    exchange: Exchange

    def shifted(self, by: int) -> "Sent":
        """A copy on another clock. The sender's times all move equally, so no duration changes."""
        replace, exchange = msgspec.structs.replace, self.exchange
        stamps = array("q", exchange.stamps)
        stamps[::2] = array("q", [time + by for time in stamps[::2]])
        started, ended = exchange.started + by, exchange.ended + by
        return replace(
            self,
            due=None if self.due is None else self.due + by,
            asked=self.asked + by,
            exchange=replace(exchange, started=started, ended=ended, stamps=stamps.tobytes()),
        )
