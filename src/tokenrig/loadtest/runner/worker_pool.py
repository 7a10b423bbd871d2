"""The run's end of its sender processes."""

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
# For the order to reach every sender, so that none begins its schedule late.
_NOTICE = 10 * MS
# Senders are waited for in slices, and a slice counts for no more than its length. So the time
# that the whole group spends suspended, as by Ctrl-Z, is not held against them.
_SLICE_S = 0.25
_EXIT_PATIENCE_S = 5
_OTHER_FILES = 64


class Lost(msgspec.Struct, frozen=True):
    """The last that is heard of a sender that has died or frozen."""

    cause: str


class WorkerPool(abc.ABC):
    """Senders go by number. Every time that is told or heard is on this process's clock."""

    # Whether a run goes on when a sender is lost.
    is_redundant = False
    # For how long a sender may neither be heard nor run, before it is given up.
    patience_s = 10.0

    def __init__(self) -> None:
        self.alive: list[int] = []
        # Why the run can't go on, if the fault is at this end.
        self.error: str | None = None
        self._selector = selectors.DefaultSelector()
        self._connections: list[socket.socket] = []
        self._silent_s: dict[int, float] = {}
        self._efforts: dict[int, float | None] = {}

    @abc.abstractmethod
    def set_up(self, setup: Setup, folder: Path) -> None:
        """`setup` is the first sender's. What they send ends up in the spool in `folder`."""

    @abc.abstractmethod
    def go(self, senders: Iterable[int]) -> int:
        """Starts senders that are ready, all at the moment that it gives."""

    def tell(self, sender: int, order: Order) -> None:
        left = memoryview(frame(order))
        # If it has died or frozen, `listen` says so.
        with contextlib.suppress(ConnectionError):
            while left and not self._is_frozen(sender):
                try:
                    left = left[self._connections[sender].send(left) :]
                except TimeoutError:
                    self._note_silence(sender, _SLICE_S)

    def listen(self, seconds: float) -> list[tuple[int, Report | Lost]]:
        """Returns as soon as there is anything to hear."""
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
            # One that was given up in the middle of an order can't be told another.
            if not self._is_frozen(sender):
                self._silent_s[sender] = 0
            reports = reader.feed(data)
            return self._sift(sender, [r for r in reports if not isinstance(r, Heartbeat)])
        return [self._lose(sender, self._ending(sender))]

    def _note_silence(self, sender: int, seconds: float) -> None:
        """A sender that is starting, or making long prompts, is silent too, but it runs."""
        before = self._silent_s[sender]
        self._silent_s[sender] += seconds
        # Its effort is read every two seconds of silence, so never while its heart beats.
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
        """A figure that changes whenever its process has run."""

    @abc.abstractmethod
    def _end(self, sender: int) -> None: ...


class LocalWorkerPool(WorkerPool):
    """They start at once, and load their code while the run gets ready."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._processes = []
        # Each sender takes a socket and a pipe here.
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
            # One that is stuck in the kernel dies only when it comes out.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_EXIT_PATIENCE_S)
        super().close()

    def _ending(self, sender: int) -> str:
        return describe_exit(self._processes[sender].wait())

    def _effort(self, sender: int) -> float | None:
        return memory.effort(self._processes[sender].pid)

    def _end(self, sender: int) -> None:
        self._processes[sender].kill()
