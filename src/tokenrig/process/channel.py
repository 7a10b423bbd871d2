"""Typed messages over a stream socket: a four-byte length, then MessagePack. Never pickle."""

import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


class FrameReader(Generic[T]):
    def __init__(self, shape: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(shape)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(self._decoder.decode(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages


class Channel:
    """The child's end. Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending:
            self.connection.sendall(data)

    def receive_one(self, shape: type[T]) -> T:
        """Receives one message, without reading any bytes that follow it."""
        (size,) = _LENGTH.unpack(self.connection.recv(_LENGTH.size, socket.MSG_WAITALL))
        return msgspec.msgpack.decode(self.connection.recv(size, socket.MSG_WAITALL), type=shape)

    def receive(self, reader: FrameReader[T]) -> Iterator[T]:
        """Yields messages until the parent closes its end."""
        while data := self.connection.recv(2**16):
            yield from reader.feed(data)
