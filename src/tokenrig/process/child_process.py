"""A child process as `Child` needs it, here or on a Ray node."""

import contextlib
import subprocess
from collections.abc import Mapping

from tokenrig.process import memory
from tokenrig.process.affinity import keep_off
from tokenrig.process.placement import Node, Placement
from tokenrig.process.ray.bridge import Bridge
from tokenrig.process.spawn import describe_exit, spawn
from tokenrig.process.spawn_environment import Filter


class LocalProcess:
    def __init__(self, entry: str, environment: Mapping[str, str]) -> None:
        self._process, self.connection = spawn(entry, environment, own_session=True)
        self.pid = self._process.pid
        # It would inherit whatever this thread is keeping off for another child.
        keep_off(None, self.pid)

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
    """It has a bridge to itself, whose `pid` stands for it. Its figures are up to a second old."""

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
