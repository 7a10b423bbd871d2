"""What a sender's connections share: open files, and memory for the replies in flight."""

import asyncio
import resource
import sys
from typing import Protocol

from tokenrig.config.values import shown_size
from tokenrig.loadtest.exchange import Fault

# The event loop, the spool, the resolver, certificates and late imports need files as well. Some
# of those report a lack of them as if the server were at fault.
_SPARE_FILES = 48


class Holder(Protocol):
    @property
    def held_bytes(self) -> int: ...

    def cut_off(self, fault: Fault) -> None:
        """Ends its request, and gives back what it held."""


class Resources:
    def __init__(self, reply_bytes: int = sys.maxsize) -> None:
        self.file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.reply_bytes = reply_bytes
        # Each connection adds what it reads, and takes it off when its reply ends.
        self.held_bytes = 0
        # Those that are open, or being opened.
        self.connections: set[Holder] = set()

    @property
    def has_room_to_connect(self) -> bool:
        most = max(1, self.file_limit - _SPARE_FILES)
        return self.file_limit == resource.RLIM_INFINITY or len(self.connections) < most

    def make_room(self) -> None:
        # Not at once, since the caller may be going through the connections that have data.
        asyncio.get_running_loop().call_soon(self._cut_off_the_largest)

    def _cut_off_the_largest(self) -> None:
        while self.held_bytes > self.reply_bytes:
            largest = max(self.connections, key=lambda connection: connection.held_bytes)
            detail = (
                f"A sender's replies in flight passed its {shown_size(self.reply_bytes)} of "
                f"memory, so the largest was cut off at {shown_size(largest.held_bytes)}."
            )
            largest.cut_off(Fault("client_resources", detail))
