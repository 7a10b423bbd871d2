"""Holds exchanges on disk until there is time to read them."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from tokenrig.cluster.channel import FrameReader, frame
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import Exchange

_BLOCK = 2**18


class Spool:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._torn = False

    def add(self, exchange: Exchange) -> None:
        """After one has failed, later ones are dropped: they couldn't be told from its remains."""
        if self._torn:
            return
        self._torn = True
        data = memoryview(frame(exchange))
        with _explained():
            while data:
                data = data[self._file.write(data) :]
        self._torn = False

    def __iter__(self) -> Iterator[Exchange]:
        """A last record that was cut short is left out."""
        reader: FrameReader[Exchange] = FrameReader(Exchange)
        self._file.seek(0)
        while block := self._file.read(_BLOCK):
            yield from reader.feed(block)


@contextlib.contextmanager
def temporary_spool() -> Iterator[Spool]:
    with contextlib.ExitStack() as stack:
        with _explained():
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        yield Spool(file)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TokenrigError(
            f"Cannot keep the replies in a temporary file: {error.strerror}. "
            "Free some space, or set TMPDIR to another folder."
        ) from None
