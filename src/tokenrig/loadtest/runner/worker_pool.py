"""Starts the sender processes, exchanges messages with them, and notices dead or frozen ones."""

import abc
import contextlib
import os
import selectors
import socket
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tokenrig.config.machine import raise_open_file_limit
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import MS
from tokenrig.loadtest.sender.messages import Go, Heartbeat, Order, Report, Setup
from tokenrig.process import memory
from tokenrig.process.channel import FrameReader, frame
from tokenrig.process.spawn import describe_exit, spawn

ENTRY = "tokenrig.loadtest.sender.process:run"
# The time allowed for the start order to reach every sender, so that none begins late.
_NOTICE = 10 * MS
# We wait for senders in short slices, and count each as no longer than this. So time for which the
# whole process group is suspended, as by Ctrl-Z, does not make them look frozen.
_SLICE_S = 0.25
_EXIT_PATIENCE_S = 5
_OTHER_FILES = 64


class Lost(msgspec.Struct, frozen=True):
    """The last that is heard of a sender that has died or frozen."""

    cause: str


class WorkerPool(abc.ABC):
    """Senders are identified by number. All times given or returned are on this process's clock."""

    # Whether a run goes on when a sender is lost.
    is_redundant = False
    # A sender that sends nothing and does not run for this long is treated as frozen.
    patience_s = 10.0

    def __init__(self) -> None:
        self.alive: list[int] = []
        # Why the run can't go on, if the fault is in this process.
        self.error: str | None = None
        self._selector = selectors.DefaultSelector()
        self._connections: list[socket.socket] = []
        self._silent_s: dict[int, float] = {}
        self._efforts: dict[int, float | None] = {}

    @abc.abstractmethod
    def set_up(self, setup: Setup, folder: Path) -> None:
        """`setup` is that of sender 0. The senders' requests end up in the spool in `folder`."""

    @abc.abstractmethod
    def go(self, senders: Iterable[int]) -> int:
        """Starts the ready senders all at one moment, and returns that moment."""

    def tell(self, sender: int, order: Order) -> None:
        left = memoryview(frame(order))
        # If the sender has died or frozen, `listen` will report it.
        with contextlib.suppress(ConnectionError):
            while left and not self._is_frozen(sender):
                try:
                    left = left[self._connections[sender].send(left) :]
                except TimeoutError:
                    self._note_silence(sender, _SLICE_S)

    def listen(self, seconds: float) -> list[tuple[int, Report | Lost]]:
        """Waits up to `seconds` for reports, and returns as soon as there are any."""
        heard: list[tuple[int, Report | Lost]] = []
        deadline = time.monotonic() + seconds
        while True:
            began = time.monotonic()
            ready = self._selector.select(min(_SLICE_S, deadline - began))
            waited_s = min(_SLICE_S, time.monotonic() - began)
            for key, _ in ready:
                sender, reader = key.data
                heard += [(sender, report) for report in self._read(sender, reader)]
            for sender in [*self.alive]:
                self._note_silence(sender, waited_s)
                if self._is_frozen(sender):
                    heard.append((sender, self._give_up(sender)))
            if heard or time.monotonic() >= deadline:
                return heard

    def close(self) -> None:
        self._selector.close()
        for connection in self._connections:
            connection.close()

    def _enlist(self, connection: socket.socket) -> None:
        sender = len(self._connections)
        connection.settimeout(_SLICE_S)
        self._connections.append(connection)
        self._silent_s[sender] = 0
        self._selector.register(connection, selectors.EVENT_READ, (sender, FrameReader(Report)))
        self.alive.append(sender)

    def _read(self, sender: int, reader: FrameReader[Report]) -> Iterable[Report | Lost]:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._connections[sender].recv(2**18)
        if data:
            # A frozen sender stays frozen: an order to it may be half written, so it can't take
            # another.
            if not self._is_frozen(sender):
                self._silent_s[sender] = 0
            reports = reader.feed(data)
            return self._sift(sender, [r for r in reports if not isinstance(r, Heartbeat)])
        return [self._lose(sender, self._ending(sender))]

    def _note_silence(self, sender: int, seconds: float) -> None:
        """Adds to the time for which a sender has been silent, unless its process is running.

        A sender that is starting, or building long prompts, is silent but not frozen.
        """
        before = self._silent_s[sender]
        self._silent_s[sender] += seconds
        # The process is checked after every two seconds of silence, so never while heartbeats
        # arrive.
        if before < self.patience_s and before // 2 < (before + seconds) // 2:
            effort = self._effort(sender)
            if effort != self._efforts.get(sender):
                self._efforts[sender], self._silent_s[sender] = effort, 0

    def _is_frozen(self, sender: int) -> bool:
        return self._silent_s[sender] >= self.patience_s

    def _give_up(self, sender: int) -> Lost:
        self._end(sender)
        ending = f"was frozen for {self.patience_s:g} s, as by SIGSTOP or a debugger, and given up"
        return self._lose(sender, ending)

    def _lose(self, sender: int, ending: str) -> Lost:
        self._selector.unregister(self._connections[sender])
        self.alive.remove(sender)
        return Lost(f"A sender process {ending}.")

    def _sift(self, sender: int, reports: list[Report]) -> Iterable[Report]:
        return reports

    @abc.abstractmethod
    def _ending(self, sender: int) -> str: ...

    @abc.abstractmethod
    def _effort(self, sender: int) -> float | None:
        """A number that changes whenever the sender's process has run."""

    @abc.abstractmethod
    def _end(self, sender: int) -> None: ...


class LocalWorkerPool(WorkerPool):
    """Senders on this machine. They start at once, and import their code while the run prepares."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._processes = []
        # Each sender needs a socket and a pipe in this process.
        raise_open_file_limit(2 * size + _OTHER_FILES)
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
        setup = msgspec.structs.replace(
            setup, folder=os.fsencode(folder), senders_on_machine=len(self._processes)
        )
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
            # A process that is stuck in the kernel dies only when it returns from there.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_EXIT_PATIENCE_S)
        super().close()

    def _ending(self, sender: int) -> str:
        return describe_exit(self._processes[sender].wait())

    def _effort(self, sender: int) -> float | None:
        return memory.effort(self._processes[sender].pid)

    def _end(self, sender: int) -> None:
        self._processes[sender].kill()
