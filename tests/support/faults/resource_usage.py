"""An idle server's memory, files, threads and children, to compare before and after a test."""

import re
import time
from typing import NamedTuple

import psutil

from tests.support.server import Server

_SETTLE_S = 60
_BUSY = ("requests_in_flight", "sequences_running", "sequences_waiting")


class ResourceUsage(NamedTuple):
    server_mib: int
    worker_mib: int
    open_files: int
    threads: int
    children: int
    requests_and_slots: int

    @classmethod
    def at_rest(cls, server: Server) -> "ResourceUsage":
        """Once it is idle and has closed its last connection, or else as it is after a minute."""
        deadline = time.monotonic() + _SETTLE_S
        process = psutil.Process(server.process.pid)
        while True:
            # Asking for the metrics opens a connection, so the files are counted after that.
            busy = busy_count(server)
            time.sleep(0.05)
            sockets = [one for one in process.net_connections("tcp") if one.raddr]
            if not (busy or sockets) or time.monotonic() > deadline:
                break
        children = process.children(recursive=True)
        return cls(
            process.memory_info().rss >> 20,
            sum(child.memory_info().rss for child in children) >> 20,
            sum(one.num_fds() for one in (process, *children)),
            process.num_threads(),
            len(children),
            busy,
        )

    def leaks(self, before: "ResourceUsage") -> list[str]:
        """Allocators keep some freed memory, and asyncio's pool keeps the threads that it made."""
        most = before._replace(
            server_mib=before.server_mib + 24,
            worker_mib=int(before.worker_mib * 1.25) + 24,
            threads=before.threads + 2,
            requests_and_slots=0,
        )
        rows = zip(self._fields, before, self, most, strict=True)
        return [f"{name} went from {was} to {now}" for name, was, now, top in rows if now > top]


def busy_count(server: Server) -> int:
    text = server.ask("/metrics").body.decode()
    levels = re.findall(rf"^tokenrig_(?:{'|'.join(_BUSY)}){{.*}} (\S+)$", text, re.MULTILINE)
    assert levels, "/metrics has none of the gauges"
    return int(sum(map(float, levels)))


def cap_memory(server: Server, more_mib: int) -> None:
    """Each of its processes fails if it takes that much more than it has now. Linux only."""
    process = psutil.Process(server.process.pid)
    for one in (process, *process.children()):
        most = one.memory_info().data + (more_mib << 20)
        one.rlimit(psutil.RLIMIT_DATA, (most, psutil.RLIM_INFINITY))
