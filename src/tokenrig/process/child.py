"""The parent's handle on a child process, which runs on this machine or on a Ray node."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from tokenrig.process import memory
from tokenrig.process.affinity import exclude_core
from tokenrig.process.channel import FrameReader, frame
from tokenrig.process.ray.bridge import Bridge
from tokenrig.process.ray_placement import Node, Placement
from tokenrig.process.spawn import Filter, describe_exit, spawn

T = TypeVar("T")


class LocalProcess:
    def __init__(self, entry: str, environment: Mapping[str, str]) -> None:
        self._process, self.connection = spawn(entry, environment, own_session=True)
        self.pid = self._process.pid
        # Otherwise the child would inherit this thread's affinity, which may exclude another
        # child's core.
        exclude_core(None, self.pid)

    def resident_bytes(self) -> int:
        return memory.resident_bytes(self.pid)

    def effort(self) -> float | None:
        return memory.effort(self.pid)

    def wait(self) -> str:
        return describe_exit(self._process.wait())

    def terminate(self, grace_s: float) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)

    def kill(self) -> None:
        self._process.kill()

    def reap(self) -> None:
        self._process.communicate()


class PlacedProcess:
    """A child on a Ray node, with a `Bridge` of its own.

    `pid` is that of the bridge's local driver process. Memory and CPU figures are up to a second
    old.
    """

    def __init__(self, entry: str, environment: Filter, placement: Placement) -> None:
        self._bridge = Bridge(placement.address)
        self._member = self._bridge.start(entry, environment, placement)
        self.pid, self.connection = self._bridge.pid, self._member.connection

    def started(self) -> Node:
        return self._bridge.started(self._member)

    def resident_bytes(self) -> int:
        return 0 if self._member.ending else self._member.vitals.resident_bytes

    def effort(self) -> float | None:
        return self._member.vitals.effort

    def wait(self) -> str:
        return self._bridge.ended(self._member)

    def terminate(self, grace_s: float) -> None:
        if self._member.node:
            self._bridge.terminate(self._member)
            self._bridge.ended(self._member, grace_s)

    def kill(self) -> None:
        self._bridge.kill()

    def reap(self) -> None:
        self._bridge.close()


class Child(asyncio.Protocol, Generic[T]):
    """A child process, started on construction. After `connect`, its messages go to `on_message`.

    With a `placement` it runs on a Ray node. `environment` must then be a module-level function,
    which is called with that node's environment variables.
    """

    def __init__(
        self,
        entry: str,
        reader: FrameReader[T],
        on_message: Callable[[T], None],
        environment: Mapping[str, str] | Filter,
        placement: Placement | None = None,
    ) -> None:
        self._reader = reader
        self._on_message = on_message
        self._process: LocalProcess | PlacedProcess
        if placement is None:
            variables = environment(os.environ) if callable(environment) else environment
            self._process = LocalProcess(entry, variables)
        elif callable(environment):
            self._process = PlacedProcess(entry, environment, placement)
        else:
            raise TypeError("This machine's environment is not for a child on another.")
        # The Ray node that the child runs on. It is set by `connect`.
        self.node: Node | None = None
        self._transport: asyncio.Transport | None = None
        self._disconnected = asyncio.Event()

    @property
    def pid(self) -> int:
        return self._process.pid

    def resident_bytes(self) -> int:
        return self._process.resident_bytes()

    def effort(self) -> object:
        """Returns a value that changes between calls if the child has used the CPU meanwhile."""
        return self._process.effort()

    async def connect(self) -> None:
        """Raises `Unavailable` if the child can't be placed."""
        loop = asyncio.get_running_loop()
        if isinstance(self._process, PlacedProcess):
            # A separate thread is used, because children that wait for cluster resources would
            # otherwise use up the loop's small thread pool.
            own = ThreadPoolExecutor(1)
            placed = loop.run_in_executor(own, self._process.started)
            own.shutdown(wait=False)
            self.node = await placed
        self._transport, _ = await loop.create_unix_connection(
            lambda: self, sock=self._process.connection
        )

    def send(self, message: object) -> None:
        """Sends a message, or does nothing if the child is gone. Use `ended` to detect that."""
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(frame(message))

    def kill(self) -> None:
        self._process.kill()

    async def ended(self) -> str:
        """Waits until all messages are delivered and the child has exited. Describes the exit."""
        await self._disconnected.wait()
        return await asyncio.to_thread(self._process.wait)

    async def close(self, grace_s: float = 0) -> None:
        """With `grace_s`, the child gets SIGTERM and that long to clean up."""
        if grace_s:
            await asyncio.to_thread(self._process.terminate, grace_s)
        self.kill()
        if self._transport is None:
            self._process.connection.close()
        else:
            self._transport.abort()
        await asyncio.to_thread(self._process.reap)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnected.set()
