"""A sender's way back to its run. On a cluster, ended requests take it in place of the spool."""

import asyncio

from tokenrig.loadtest.exchange import Sent
from tokenrig.loadtest.sender import messages
from tokenrig.process.channel import frame

# Every write costs the node a call through Ray, so requests are gathered for a moment.
_GATHER_S = 0.05
MAX_BACKLOG_BYTES = 2**28


class Uplink:
    """Writes are buffered, so that a run which is held up doesn't hold up the sender."""

    def __init__(self, outgoing: asyncio.StreamWriter) -> None:
        self._outgoing = outgoing
        self._gathered: list[bytes] = []

    @property
    def is_overloaded(self) -> bool:
        return self._outgoing.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES

    def add(self, sent: Sent) -> None:
        if not self._gathered:
            asyncio.get_running_loop().call_later(_GATHER_S, self._flush)
        self._gathered.append(frame(messages.Shipped(sent)))

    def tell(self, report: messages.Report) -> None:
        """It arrives after every request that was added before it."""
        self._gathered.append(frame(report))
        self._flush()

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, []
        if gathered and not self._outgoing.is_closing():
            self._outgoing.writelines(gathered)
