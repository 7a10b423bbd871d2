"""The process that joins a Ray cluster. Its actors, and so their children, end with it.

It is not the parent itself, because Ray takes over a driver's signals, and ends the process when
the head is lost.
"""

import os
import socket
import threading

import ray

from tokenrig.core.errors import Failure, TokenrigError, Unavailable
from tokenrig.process.channel import Channel, FrameReader
from tokenrig.process.placement import head_of
from tokenrig.process.ray import actor as actor_module
from tokenrig.process.ray import messages
from tokenrig.process.ray.driver_relay import Relay, living_nodes

_CONNECT_S = 4
_JOIN_S = 25


def run(channel: Channel) -> None:
    # Ray would put the working folder on its workers' import path.
    os.chdir("/")
    # Ray prints every node's troubles. Those that concern the parent reach it as reports.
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
    actor = ray.remote(max_concurrency=4, enable_task_events=False)(actor_module.Host)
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
