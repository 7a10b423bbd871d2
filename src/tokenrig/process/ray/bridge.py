"""The parent's end of a Ray driver, through which it starts children on the cluster's nodes."""

import contextlib
import dataclasses
import os
import re
import socket
import threading
from collections.abc import Callable, Mapping

from tokenrig.core.errors import Failure, Unavailable
from tokenrig.process.affinity import exclude_core
from tokenrig.process.channel import Channel, FrameReader, frame
from tokenrig.process.ray import messages
from tokenrig.process.ray_placement import AUTO, Node, Placement, check_address
from tokenrig.process.spawn import Filter, describe_exit, inherited, spawn

_ENTRY = "tokenrig.process.ray.driver:run"
_NEEDED = re.compile(r"(PATH|HOME|LANG|TMPDIR|TZ)$|PYTHON|(LC|LD|DYLD)_")


@dataclasses.dataclass
class RemoteChild:
    """A child process on a Ray node. The parent uses `connection`, and must close it."""

    number: int
    connection: socket.socket
    vitals: messages.ResourceUsage
    node: Node | None = None
    refusal: Failure | None = None
    ending: str | None = None


class Bridge:
    """Starts a driver, which joins the cluster in the background.

    Any thread may wait on the bridge. Closing it ends every child.
    """

    def __init__(self, address: str) -> None:
        if address == AUTO:
            address = os.environ.get("RAY_ADDRESS") or AUTO
        check_address(address)
        self._members: list[RemoteChild] = []
        self._nodes: list[Node] | None = None
        self._refusal: Failure | None = None
        self._changed = threading.Condition()
        self._process, self._socket = spawn(_ENTRY, _environment(os.environ), own_session=True)
        exclude_core(None, self.pid)
        self._tell(address)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def nodes(self) -> list[Node]:
        """Returns the nodes that were alive when the driver joined the cluster."""
        self._wait(lambda: self._nodes is not None or self._refusal)
        if self._refusal:
            raise self._refusal.to_error()
        return self._nodes or []

    def start(self, entry: str, environment: Filter, placement: Placement) -> RemoteChild:
        """Starts a child. `environment` runs on the node, so it must be a module-level function."""
        ours, theirs = socket.socketpair()
        with self._changed:
            member = RemoteChild(
                len(self._members), ours, messages.ResourceUsage(len(self._members))
            )
            self._members.append(member)
        name = f"{environment.__module__}:{environment.__qualname__}"
        with theirs:
            self._tell(messages.Start(member.number, entry, name, placement), theirs.fileno())
        return member

    def started(self, member: RemoteChild) -> Node:
        """Waits until the child runs, and returns its node. Raises if it can't be started."""
        self._wait(lambda: member.node or member.refusal or self._refusal)
        if member.node:
            return member.node
        refusal = member.refusal or self._refusal
        assert refusal is not None
        raise refusal.to_error()

    def ended(self, member: RemoteChild, patience_s: float | None = None) -> str:
        """Waits for the child to end, and returns a phrase such as "exited with code 1"."""
        self._wait(lambda: member.ending or member.refusal or self._refusal, patience_s)
        if member.ending:
            return member.ending
        refusal = member.refusal or self._refusal
        cause = refusal.message.rstrip(".") if refusal else "It does not answer"
        return f"{'was cut off' if member.node else 'could not start'}. {cause}"

    def terminate(self, member: RemoteChild) -> None:
        self._tell(messages.Terminate(member.number))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._listener.join()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._socket.close()

    def _tell(self, message: object, *descriptors: int) -> None:
        # If the driver has ended, `_listen` says why.
        with contextlib.suppress(OSError):
            if descriptors:
                socket.send_fds(self._socket, [frame(message)], descriptors)
            else:
                self._socket.sendall(frame(message))

    def _wait(self, condition: Callable[[], object], patience_s: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(condition, patience_s)

    def _listen(self) -> None:
        reader = FrameReader[messages.Report](messages.Report)
        with contextlib.suppress(OSError):
            for report in Channel(self._socket).receive(reader):
                self._note(report)
        how = describe_exit(self._process.wait())
        lost = Unavailable(f"The Ray driver {how}. If the head is gone, 'ray status' says so.")
        self._note(messages.Refused(None, self._refusal or Failure.of(lost)))

    def _note(self, report: messages.Report) -> None:
        with self._changed:
            match report:
                case messages.Joined():
                    self._nodes = report.nodes
                case messages.Started():
                    self._members[report.member].node = report.node
                case messages.ResourceUsage():
                    self._members[report.member].vitals = report
                case messages.Ended():
                    self._members[report.member].ending = report.how
                case messages.Refused() if report.member is not None:
                    self._members[report.member].refusal = report.failure
                case messages.Refused():
                    self._refusal = report.failure
            self._changed.notify_all()


def _environment(parent: Mapping[str, str]) -> dict[str, str]:
    """Returns the driver's environment. Its only secret is Ray's token, in Ray's variables."""
    rays = {k: v for k, v in parent.items() if k.startswith("RAY_") and k != "RAY_ADDRESS"}
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "OPENBLAS_NUM_THREADS": "1"}
    return inherited(parent, _NEEDED) | rays | quiet
