"""Messages between a parent and its Ray driver. A member is a child, numbered in start order."""

import msgspec

from tokenrig.core.errors import Failure
from tokenrig.process.ray_placement import Node, Placement


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Start(_Message, frozen=True):
    """The member's socket comes with it."""

    member: int
    entry: str
    # MODULE:FUNCTION, which makes the child's environment out of the node's.
    environment: str
    placement: Placement


class Terminate(_Message, frozen=True):
    member: int


class Joined(_Message, frozen=True):
    nodes: list[Node]


class Started(_Message, frozen=True):
    member: int
    node: Node


class ResourceUsage(_Message, frozen=True):
    member: int
    resident_bytes: int = 0
    effort: float | None = None


class Ended(_Message, frozen=True):
    member: int
    how: str


class Refused(_Message, frozen=True):
    """Without a member, the cluster could not be joined."""

    member: int | None
    failure: Failure


Order = Start | Terminate
Report = Joined | Started | ResourceUsage | Ended | Refused
