"""The server's log: text or JSON lines on standard error, written without blocking the server."""

import contextlib
import datetime
import json
import logging
import logging.handlers
import os
import queue
import select
import sys
import threading
from collections.abc import Iterable, Iterator

_MOST_WAITING_BYTES = 16 * 2**20
_LAST_LINES_S = 2


class _Text(logging.Formatter):
    """Formats each record as one line.

    A message or traceback may quote a request, so characters that could start a new line or control
    a terminal are escaped.
    """

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if not text.isprintable():
            text = text.translate(
                {ord(c): ascii(c)[1:-1] for c in set(text) if not c.isprintable()}
            )
        return f"{_time(record)} {text}" if hasattr(record, "fields") else text


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower()}
        if fields := getattr(record, "fields", None):
            # A request's message only repeats its fields as text.
            return json.dumps(line | {"message": "request"} | fields)
        return json.dumps(line | {"message": super().format(record)})


class _Writer(logging.Handler):
    """Writes in a thread, and drops lines if it falls behind, so a full pipe can't block us."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = queue.SimpleQueue[bytes]()
        # Each counter is changed by only one side, the loggers or the writing thread.
        self._queued = self._written = self._dropped = 0
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued - self._written > _MOST_WAITING_BYTES:
            self._dropped += 1
            return
        if self._dropped:
            notice = f"{self._dropped} log lines were dropped: standard error was not read."
            self._dropped = 0
            self.emit(logging.makeLogRecord({"msg": notice, "levelname": "WARNING"}))
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._queued += len(line)
        self._lines.put(line)

    def finish(self) -> None:
        self._lines.put(b"")
        self._thread.join(_LAST_LINES_S)

    def _write(self) -> None:
        # This bypasses sys.stderr, because a blocked thread would still hold its lock at exit.
        while line := self._lines.get():
            rest = line
            with contextlib.suppress(OSError):
                while rest:
                    try:
                        rest = rest[os.write(2, rest) :]
                    except BlockingIOError:
                        select.select([], [2], [])
            self._written += len(line)


@contextlib.contextmanager
def held_log() -> Iterator[list[logging.LogRecord]]:
    """Buffers log records until the format is known.

    After an error they are written as they are.
    """
    root, holder = logging.getLogger(), logging.handlers.BufferingHandler(sys.maxsize)
    before, root.handlers = root.handlers, [holder]
    try:
        yield holder.buffer
    except BaseException:
        root.handlers = before
        for record in holder.buffer:
            root.handle(record)
        raise
    root.handlers = before


@contextlib.contextmanager
def server_log(log_format: str, held: Iterable[logging.LogRecord]) -> Iterator[None]:
    root, writer = logging.getLogger(), _Writer()
    writer.setFormatter(_Json() if log_format == "json" else _Text())
    before, root.handlers = root.handlers, [writer]
    for record in held:
        writer.handle(record)
    try:
        yield
    finally:
        root.handlers = before
        writer.finish()


def _time(record: logging.LogRecord) -> str:
    moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
