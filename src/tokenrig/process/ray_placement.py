"""Where on a Ray cluster a child is to run."""

import importlib.util
import re

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.core.install_hints import install_line

AUTO = "auto"
_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})")


class Node(msgspec.Struct, frozen=True):
    id: str
    host: str
    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"node {self.host} ({self.id[:8]})"


class Placement(msgspec.Struct, frozen=True):
    """Ray reserves `cpus` and `gpus` for the child, on the node with the id `node` or on any."""

    address: str
    cpus: float = 0
    gpus: float = 0
    node: str | None = None


def head_of(address: str) -> tuple[str, int] | None:
    """Returns the head node's host and port, or None for `auto`.

    Other forms are refused. Given `local`, for example, Ray would start a new cluster.
    """
    if address == AUTO:
        return None
    match = _HOST_AND_PORT.fullmatch(address)
    if not match or not 0 < int(match[2]) < 2**16:
        raise InvalidInput(
            f"{address!r} is not the address of a Ray cluster. Give its head's HOST:PORT, as "
            f"'ray start' printed it, or '{AUTO}'. Ray Client (ray://) is not supported."
        )
    return match[1].strip("[]"), int(match[2])


def check_address(address: str) -> None:
    """Checks the form of the address, and that Ray is installed, without contacting the cluster."""
    head_of(address)
    if importlib.util.find_spec("ray") is None:
        raise InvalidInput(f"A cluster needs Ray. {install_line('ray')}")
