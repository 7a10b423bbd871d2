"""The driver process, which joins a Ray cluster and relays bytes to and from its actors.

The actors, and so their children, end with it. Only one chunk is in flight in each direction, so a
reader that stops also blocks the writer.

The driver is separate from the parent because Ray takes over a driver's signals, and ends the
process when the head node is lost.
"""

import contextlib
import os
import socket
import threading
import time
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tokenrig.core.errors import Failure, TokenrigError, Unavailable
from tokenrig.core.version import __version__
from tokenrig.process.channel import Channel, FrameReader
from tokenrig.process.ray import actor as actor_module
from tokenrig.process.ray import messages
from tokenrig.process.ray.actor import PIECE_BYTES
from tokenrig.process.ray_placement import Node, Placement, head_of
from tokenrig.process.spawn import describe_exit

_START_S = 30
_VITALS_S = 1

_CONNECT_S = 4
_JOIN_S = 25


def living_nodes() -> list[Node]:
    nodes = (
        Node(n["NodeID"], n["NodeManagerAddress"], has.get("CPU", 0), has.get("GPU", 0))
        for n in ray.nodes()
        if n["Alive"] and (has := n["Resources"]) is not None
    )
    return sorted(nodes, key=lambda node: (node.host, node.id))


class Relay:
    def __init__(
        self, kind: Any, order: messages.Start, connection: socket.socket, channel: Channel
    ) -> None:
        self._member, self._connection, self._channel = order.member, connection, channel
        self._actor: Any = None
        threading.Thread(target=self._run, args=(kind, order), daemon=True).start()

    def terminate(self) -> None:
        if self._actor is not None:
            self._actor.terminate.remote()

    def _run(self, kind: Any, order: messages.Start) -> None:
        try:
            node = self._start(kind, order)
            self._channel.send(messages.Started(self._member, node))
            for work in (self._relay_to_child, self._report_vitals):
                threading.Thread(target=work, daemon=True).start()
            self._channel.send(messages.Ended(self._member, self._relay_to_parent(node)))
        except Exception as error:
            if not isinstance(error, Unavailable):
                error = Unavailable(f"Ray could not start a process: {_last_line(error)}")
            self._channel.send(messages.Refused(self._member, Failure.of(error)))
        finally:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            if self._actor is not None:
                ray.kill(self._actor)

    def _start(self, kind: Any, order: messages.Start) -> Node:
        placement = order.placement
        _check_room(placement, living_nodes())
        strategy = placement.node and NodeAffinitySchedulingStrategy(placement.node, soft=False)
        self._actor = kind.options(
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            scheduling_strategy=strategy or "SPREAD",
        ).remote()
        starting = self._actor.start.remote(order.entry, order.environment, __version__)
        try:
            node_id, fault = ray.get(starting, timeout=_START_S)
        except GetTimeoutError:
            if not (placement.cpus or placement.gpus):
                raise Unavailable(
                    f"Ray started no process in {_START_S} s. Check its nodes with 'ray status'."
                ) from None
            raise Unavailable(
                f"Ray found no room for {_needs(placement)} in {_START_S} s. "
                "'ray status' shows what is in use. Free some, or add a node."
            ) from None
        node = next((node for node in living_nodes() if node.id == node_id), None)
        if node is None:
            raise Unavailable("A Ray node was lost while it started a process. Try again.")
        if fault:
            raise Unavailable(f"Ray's {node} {fault}")
        return node

    def _relay_to_parent(self, node: Node) -> str:
        try:
            while data := ray.get(self._actor.read.remote()):
                with contextlib.suppress(ConnectionError):
                    self._connection.sendall(data)
            return f"{describe_exit(ray.get(self._actor.wait.remote()))} on {node}"
        except RayError:
            return f"was lost with Ray's {node}, or with its actor there"

    def _relay_to_child(self) -> None:
        with contextlib.suppress(RayError, OSError):
            while data := self._connection.recv(PIECE_BYTES):
                ray.get(self._actor.write.remote(data))
            ray.get(self._actor.write.remote(b""))

    def _report_vitals(self) -> None:
        with contextlib.suppress(RayError, OSError):
            while True:
                resident_bytes, effort = ray.get(self._actor.vitals.remote())
                self._channel.send(messages.ResourceUsage(self._member, resident_bytes, effort))
                time.sleep(_VITALS_S)


def _check_room(placement: Placement, nodes: list[Node]) -> None:
    """Raises if no node is large enough. Ray itself would wait for one for ever."""
    if not any(n.cpus >= placement.cpus and n.gpus >= placement.gpus for n in nodes):
        sizes = "; ".join(sorted({_needs(node) for node in nodes}))
        raise Unavailable(
            f"No node of the Ray cluster at {placement.address} has {_needs(placement)}. "
            f"Its nodes have: {sizes}. Ask for less, or add a node."
        )


def _needs(of: Placement | Node) -> str:
    return f"{of.cpus:g} CPU{'s' * (of.cpus != 1)} and {of.gpus:g} GPU{'s' * (of.gpus != 1)}"


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


def run(channel: Channel) -> None:
    # Ray would put the working folder on its workers' import path.
    os.chdir("/")
    # Ray prints the errors of every node, so its output is discarded. Errors that concern the
    # parent are sent to it as messages.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    try:
        _join(channel.receive_one(str), channel)
    except TokenrigError as error:
        channel.send(messages.Refused(None, Failure.of(error)))
        return
    ray.cloudpickle.register_pickle_by_value(actor_module)
    # A thread each to read, to write, to ask for vitals and to terminate.
    actor = ray.remote(max_concurrency=4, enable_task_events=False)(actor_module.ChildActor)
    channel.send(messages.Joined(living_nodes()))

    reader = FrameReader[messages.Order](messages.Order)
    relays: dict[int, Relay] = {}
    sockets: list[int] = []
    while True:
        data, received, _, _ = socket.recv_fds(channel.connection, 2**16, 16)
        if not data:
            return
        sockets += received
        for order in reader.feed(data):
            if isinstance(order, messages.Start):
                connection = socket.socket(fileno=sockets.pop(0))
                relays[order.member] = Relay(actor, order, connection, channel)
            else:
                relays[order.member].terminate()


def _join(address: str, channel: Channel) -> None:
    def refusal(cause: object) -> Unavailable:
        return Unavailable(
            f"Cannot join the Ray cluster at {address}: {cause}. Check the address with "
            "'ray status'. This machine must be one of the cluster's nodes."
        )

    def give_up() -> None:
        channel.send(messages.Refused(None, Failure.of(refusal(f"no answer in {_JOIN_S} s"))))
        os._exit(0)

    # Ray alone would keep trying for minutes.
    deadline = threading.Timer(_JOIN_S, give_up)
    deadline.start()
    try:
        if head := head_of(address):
            socket.create_connection(head, _CONNECT_S).close()
        ray.init(address=address, log_to_driver=False, configure_logging=False)
    except Exception as error:
        cause = getattr(error, "strerror", None) or error.__cause__ or error
        raise refusal(" ".join(str(cause).split())[:800].rstrip(".")) from None
    finally:
        deadline.cancel()
