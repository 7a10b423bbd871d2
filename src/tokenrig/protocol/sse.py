"""Server-sent events, in both directions."""

import codecs

import msgspec

from tokenrig.core.errors import TokenrigError

DONE = b"[DONE]"
KEEPALIVE = b": keep-alive\n\n"
MAX_EVENT_BYTES = 16 * 2**20
_USUAL = (b"", b"message")
_CR, _LF = b"\r\n"


def encode_event(data: bytes) -> bytes:
    """`data` is one line, as compact JSON always is."""
    return b"data: " + data + b"\n\n"


def encode_named(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


class EventTooLarge(TokenrigError):
    default_code = "event_too_large"


class EventDecoder:
    """Gives the data of each event, however the stream is split.

    An event named `error` is given as OpenAI's error. One with another name of its own, such as a
    ping, is given only if it holds an object. Beyond the standard, a line that starts with `{` is
    an event, and so is an `error:` field: servers send both.
    """

    def __init__(self, limit: int = MAX_EVENT_BYTES) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._data: list[bytes] = []
        self._name = b""
        self._size = 0
        self._at_start = True
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        # Nearly every read of a stream is one whole event of one line.
        if (
            data.find(_LF) == len(data) - 2
            and data[:6] == b"data: "
            and data[-1] == _LF
            and _CR not in data
            and len(data) <= self._limit
            and not (self._partial or self._data or self._name or self._after_cr)
        ):
            self._at_start = False
            return [data[6:-2]]
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        # For bytes, splitlines knows just the standard's three line ends.
        lines = data.splitlines()
        rest = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        events = self._read(lines)
        self._check(self._size + len(self._partial))
        return events

    def finish(self) -> list[bytes]:
        """At the end of the stream: a last event that lacks its blank line."""
        last = bytes(self._partial)
        self._partial.clear()
        return self._read([last, b""])

    def _read(self, lines: list[bytes]) -> list[bytes]:
        if self._at_start and lines:
            lines[0], self._at_start = lines[0].removeprefix(codecs.BOM_UTF8), False
        events = []
        for line in lines:
            if line.startswith(b"data:") or line == b"data":
                self._data.append(line[5:].removeprefix(b" "))
                self._size += len(line)
                self._check(self._size)
            elif not line:
                data = b"\n".join(self._data)
                if self._name == b"error":
                    events.append(_as_error(data))
                elif self._data and (
                    self._name in _USUAL or data.lstrip().startswith((b"{", DONE))
                ):
                    events.append(data)
                self._data, self._name, self._size = [], b"", 0
            elif line.startswith(b"event:"):
                self._name = line[6:].strip()
            elif line.startswith(b"error:"):
                self._check(len(line))
                events.append(_as_error(line[6:]))
            elif line.startswith(b"{"):
                self._check(len(line))
                events.append(line)
        return events

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise EventTooLarge(f"The server sent an event of more than {self._limit} bytes.")


def _as_error(data: bytes) -> bytes:
    said = data.strip()
    if not said.startswith(b"{"):
        said = msgspec.json.encode(said.decode(errors="replace") or "An error event with no text.")
    return b'{"object":"error","error":%b}' % said
