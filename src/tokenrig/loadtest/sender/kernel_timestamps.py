"""Reads connections along with the time at which the kernel received their bytes (Linux only).

These timestamps stay accurate while the sender is busy with other streams, so it can read in
batches. Chunks of one stream that are read together all get the time of the last.
"""

import asyncio
import contextlib
import select
import socket
import struct
import sys
from collections.abc import Callable
from time import monotonic_ns, time_ns
from typing import Any, Protocol

from tokenrig.loadtest.exchange import MS, SECOND

# Python's socket module does not define this option.
_SO_TIMESTAMPNS = 35
_TIME = struct.Struct("ll")
_ROOM_FOR_TIME = 64
_READ_BYTES = 2**15
_REST = MS
_WINDOW = 50 * MS


class Receiver(Protocol):
    def receive(self, data: bytes, time: int) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...


def is_worth_resting(reads_per_s: float, streams: int, requests_per_s: float) -> bool:
    """Whether to read in batches with a short sleep between them.

    Waking for each chunk costs as much as reading it, so a busy sender sleeps. It doesn't if that
    would merge a stream's chunks, or add much to a request's time.
    """
    busy = reads_per_s >= 5000
    return busy and reads_per_s <= 200 * streams and requests_per_s <= 5 * streams


class TimestampingReader:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise NotImplementedError
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._readers: dict[int, tuple[Callable[..., Any], Receiver]] = {}
        self._resting = False
        self._streams = self._reads = self._requests = 0
        self._since = monotonic_ns()
        self._loop.add_reader(self._epoll.fileno(), self._read)

    def take_over(self, transport: asyncio.Transport, receiver: Receiver) -> Callable[[], None]:
        """Takes over reading. The transport still writes, and still owns the socket.

        Call the returned function when the transport closes.
        """
        number = transport.get_extra_info("socket").fileno()
        borrowed = _Borrowed(fileno=number)
        with contextlib.suppress(OSError):
            borrowed.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._epoll.register(number, select.EPOLLIN)
        transport.pause_reading()
        reader = self._readers[number] = borrowed.recvmsg, receiver

        def give_up() -> None:
            # A transport that failed to write has closed its socket, so another connection may have
            # the same descriptor by now.
            if self._readers.get(number) is reader:
                del self._readers[number]
                with contextlib.suppress(OSError):
                    self._epoll.unregister(number)

        return give_up

    def request_began(self) -> None:
        self._streams += 1
        self._requests += 1

    def request_ended(self) -> None:
        self._streams -= 1

    def _read(self) -> None:
        readers, unpack = self._readers, _TIME.unpack
        # Read every ready socket, so that the loop's lag also bounds how long a chunk waited.
        ready = self._epoll.poll(0, len(readers) + 1)
        # The kernel's timestamps use the wall clock, which may be set at any time.
        wall_ahead = time_ns() - (began := monotonic_ns())
        second, its_start = None, 0
        for number, _ in ready:
            read, receiver = readers[number]
            try:
                data, notes, _, _ = read(_READ_BYTES, _ROOM_FOR_TIME)
            except BlockingIOError:
                continue
            except OSError as error:
                receiver.connection_lost(error)
                continue
            if not data:
                receiver.connection_lost(None)
            elif notes:
                seconds, nanoseconds = unpack(notes[0][2])
                if seconds != second:
                    second, its_start = seconds, seconds * SECOND - wall_ahead
                time = its_start + nanoseconds
                receiver.receive(data, time if time <= began else min(time, monotonic_ns()))
            else:
                receiver.receive(data, monotonic_ns())
        self._reads += len(ready)
        if began - self._since >= _WINDOW:
            self._choose_pace(began)
        if self._resting:
            behind = monotonic_ns() - began > _REST
            self._loop.call_later(0 if behind else _REST / SECOND, self._read)

    def _choose_pace(self, now: int) -> None:
        per_s = SECOND / (now - self._since)
        resting = is_worth_resting(self._reads * per_s, self._streams, self._requests * per_s)
        if resting and not self._resting:
            self._loop.remove_reader(self._epoll.fileno())
        elif self._resting and not resting:
            self._loop.add_reader(self._epoll.fileno(), self._read)
        self._resting, self._since, self._reads, self._requests = resting, now, 0, 0


class _Borrowed(socket.socket):
    def __del__(self) -> None:
        self.detach()
