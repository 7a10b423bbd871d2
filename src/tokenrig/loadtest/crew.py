"""The run's end of its sender processes."""

import abc
import contextlib
import os
import selectors
import socket
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tokenrig.cluster.channel import FrameReader, frame
from tokenrig.cluster.spawn import describe_exit, spawn
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import MS
from tokenrig.loadtest.sending.messages import Go, Order, Report, Setup

ENTRY = "tokenrig.loadtest.sending.process:run"
# For the order to reach every sender, so that none begins its schedule late.
_NOTICE = 10 * MS


class Lost(msgspec.Struct, frozen=True):
    """The last that is heard of a sender that has died."""

    cause: str


class Crew(abc.ABC):
    """Senders go by number. Every time that is told or heard is on this process's clock."""

    # Whether a run goes on when a sender is lost.
    is_redundant = False

    def __init__(self) -> None:
        self.alive: list[int] = []
        # Why the run can't go on, if the fault is at this end.
        self.error: str | None = None
        self._selector = selectors.DefaultSelector()
        self._connections: list[socket.socket] = []

    @abc.abstractmethod
    def set_up(self, setup: Setup, folder: Path) -> None:
        """`setup` is the first sender's. What they send ends up in the spool in `folder`."""

    @abc.abstractmethod
    def go(self, senders: Iterable[int]) -> int:
        """Starts senders that are ready, all at the moment that it gives."""

    def tell(self, sender: int, order: Order) -> None:
        # If it has died, `listen` says so.
        with contextlib.suppress(ConnectionError):
            self._connections[sender].sendall(frame(order))

    def listen(self, seconds: float) -> list[tuple[int, Report | Lost]]:
        """Returns as soon as there is anything to hear."""
        heard: list[tuple[int, Report | Lost]] = []
        deadline = time.monotonic() + seconds
        while True:
            for key, _ in self._selector.select(deadline - time.monotonic()):
                sender, reader = key.data
                heard += [(sender, report) for report in self._read(sender, reader)]
            if heard or time.monotonic() >= deadline:
                return heard

    def close(self) -> None:
        self._selector.close()
        for connection in self._connections:
            connection.close()

    def _enlist(self, connection: socket.socket) -> None:
        sender = len(self._connections)
        self._connections.append(connection)
        self._selector.register(connection, selectors.EVENT_READ, (sender, FrameReader(Report)))
        self.alive.append(sender)

    def _read(self, sender: int, reader: FrameReader[Report]) -> Iterable[Report | Lost]:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._connections[sender].recv(2**18)
        if data:
            return self._sift(sender, reader.feed(data))
        self._selector.unregister(self._connections[sender])
        self.alive.remove(sender)
        return [Lost(f"A sender process {self._ending(sender)}.")]

    def _sift(self, sender: int, reports: list[Report]) -> Iterable[Report]:
        return reports

    @abc.abstractmethod
    def _ending(self, sender: int) -> str: ...


class LocalCrew(Crew):
    """They start at once, and load their code while the run gets ready."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._processes = []
        try:
            for _ in range(size):
                process, connection = spawn(ENTRY, os.environ, own_session=False)
                self._processes.append(process)
                self._enlist(connection)
        except OSError as error:
            self.close()
            raise TokenrigError(
                f"Cannot start a sender process: {error.strerror}. Give fewer --processes."
            ) from None

    def set_up(self, setup: Setup, folder: Path) -> None:
        setup = msgspec.structs.replace(setup, folder=os.fsencode(folder))
        for sender in self.alive:
            self.tell(sender, setup.for_sender(sender))

    def go(self, senders: Iterable[int]) -> int:
        start = time.monotonic_ns() + _NOTICE
        for sender in senders:
            self.tell(sender, Go(start))
        return start

    def close(self) -> None:
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.communicate()
        super().close()

    def _ending(self, sender: int) -> str:
        return describe_exit(self._processes[sender].wait())
