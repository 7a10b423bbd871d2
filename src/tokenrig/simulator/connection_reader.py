"""From a connection's bytes to whole requests, within bounds. It does no I/O."""

from collections import deque
from typing import NamedTuple

import httptools

from tokenrig.core.errors import InvalidInput, TooLarge
from tokenrig.core.limits import Limits

MOST_BODY_BYTES = Limits().body_bytes
MOST_HEAD_BYTES = 2**16


class Request(NamedTuple):
    method: str
    target: str
    headers: dict[bytes, bytes]
    body: bytes
    # HTTP/1.0 has no chunks, so its streams end with the connection.
    chunks: bool
    keep_alive: bool


class Reader:
    """An error is the last thing to be put in `ready`: nothing after it can be understood."""

    def __init__(self) -> None:
        self.ready: deque[Request | InvalidInput] = deque()
        self.awaits_continue = False
        self._failed = False
        self._parser = httptools.HttpRequestParser(self)
        self._head_bytes = 0
        self.on_message_begin()

    def feed(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            while data and not self._failed:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._fail(InvalidInput("This is not an HTTP/1.1 request. Use http://, without TLS."))
        if self._head_bytes > MOST_HEAD_BYTES:
            self._fail(TooLarge("The headers are larger than 64 KiB. Send fewer."))

    def on_message_begin(self) -> None:
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._check_size(int(self._headers.get(b"content-length", 0)))
        self.awaits_continue = self._headers.get(b"expect", b"").lower() == b"100-continue"

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        self._body += part
        self._check_size(len(self._body))

    def on_message_complete(self) -> None:
        self.awaits_continue = False
        parser = self._parser
        if self._failed or parser.should_upgrade():
            return
        method, target = parser.get_method().decode(), self._target.decode("latin-1")
        modern = parser.get_http_version() == "1.1"
        keep_alive = modern and parser.should_keep_alive()
        body = bytes(self._body)
        self._body.clear()
        self.ready.append(Request(method, target, self._headers, body, modern, keep_alive))

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again.

        Clients that prefer HTTP/2 offer an upgrade, and httptools would then skip the body.
        """
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self._headers.pop(b"upgrade", None) is None:
                raise httptools.HttpParserError from None
            lines = [b"%b %b HTTP/1.1" % (self._parser.get_method(), self._target)]
            lines += [b"%b: %b" % header for header in self._headers.items()]
            self._parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _check_size(self, size: int) -> None:
        if size > MOST_BODY_BYTES:
            self._body.clear()
            self._fail(TooLarge(f"The body is larger than {MOST_BODY_BYTES >> 20} MiB. Send less."))

    def _fail(self, error: InvalidInput) -> None:
        if not self._failed:
            self._failed = True
            self.ready.append(error)
