"""Senders on the nodes of a Ray cluster, which share neither files nor a clock with the run.

The pool sends them the dataset, measures their clocks' offsets, and spools their requests.
"""

import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from tokenrig.core.errors import TokenrigError, Unavailable
from tokenrig.loadtest.exchange import MS, Sent
from tokenrig.loadtest.recording.spool import SpoolWriter
from tokenrig.loadtest.runner.worker_pool import ENTRY, WorkerPool
from tokenrig.loadtest.sender import messages
from tokenrig.loadtest.workload.dataset_cache import pieces_of_dataset_cache
from tokenrig.process.ray.bridge import Bridge
from tokenrig.process.ray_placement import Placement

_ROUNDS = 8

# The time allowed for the start order to cross Ray, on top of the slowest sender's round trip.
_NOTICE = 200 * MS


class Skew:
    """Estimates a remote clock's offset, assuming it was read halfway through the fastest trip."""

    def __init__(self) -> None:
        # `ahead` is what to add to our time to get theirs. Its error is at most half of
        # `round_trip`.
        self.ahead = 0
        self.round_trip: float = math.inf
        self._rounds = 0

    @property
    def is_known(self) -> bool:
        return self._rounds >= _ROUNDS

    def add(self, asked: int, their_time: int, answered: int) -> None:
        self._rounds += 1
        if answered - asked < self.round_trip:
            self.round_trip = answered - asked
            self.ahead = their_time - (asked + answered) // 2


class RayWorkerPool(WorkerPool):
    """Without a `size`, there is a sender on each node that offers CPUs."""

    is_redundant = True
    # Longer than Ray takes to report a lost node or head, since its report says more.
    patience_s = 90.0

    def __init__(self, address: str, size: int | None) -> None:
        super().__init__()
        self._spools: list[SpoolWriter] = []
        self._skews: dict[int, Skew] = {}
        # When each sender whose clock is being read was last asked.
        self._asked: dict[int, int] = {}
        self._bridge = Bridge(address)
        try:
            nodes = [node for node in self._bridge.nodes() if node.cpus]
            if not nodes:
                raise Unavailable(
                    f"No node of the Ray cluster at {address} offers CPUs. Add one that does."
                )
            places = [nodes[sender % len(nodes)].id for sender in range(size or len(nodes))]
            self.nodes = len(set(places))
            # No CPU is reserved, so that senders can start on a cluster whose CPUs are all taken by
            # models.
            self._members = [
                self._bridge.start(ENTRY, dict, Placement(address, node=node)) for node in places
            ]
            for member in self._members:
                self._enlist(member.connection)
        except BaseException:
            self.close()
            raise

    def set_up(self, setup: messages.Setup, folder: Path) -> None:
        on_each = -(-len(self._members) // self.nodes)
        setup = replace(setup, route=setup.route.portable(), senders_on_machine=on_each)
        for sender, member in enumerate(self._members):
            self._bridge.started(member)
            self._spools.append(SpoolWriter(folder, sender))
            self.tell(sender, setup.for_sender(sender))
        for name, data in pieces_of_dataset_cache(folder):
            for sender in self.alive:
                self.tell(sender, messages.DatasetCachePiece(name, data))

    def go(self, senders: Iterable[int]) -> int:
        skews = {sender: self._skews[sender] for sender in senders}
        start = time.monotonic_ns() + _NOTICE + int(max(s.round_trip for s in skews.values()))
        for sender, skew in skews.items():
            self.tell(sender, messages.Go(start + skew.ahead))
        return start

    def close(self) -> None:
        self._bridge.close()
        for spool in self._spools:
            spool.close()
        super().close()

    def _sift(self, sender: int, reports: list[messages.Report]) -> Iterator[messages.Report]:
        for report in reports:
            match report:
                case messages.Ready():
                    # Clocks drift, so they are measured again before each stage, while there is no
                    # load.
                    self._skews[sender] = Skew()
                    self._ask_time(sender)
                case messages.Time() if report.asked == self._asked.get(sender):
                    skew = self._skews[sender]
                    skew.add(self._asked.pop(sender), report.now, time.monotonic_ns())
                    if skew.is_known:
                        yield messages.Ready()
                    else:
                        self._ask_time(sender)
                case messages.Time():
                    pass
                case messages.FinishedRequest():
                    self._keep(sender, report.sent)
                case messages.Done():
                    self._asked.pop(sender, None)
                    until = report.paused_until
                    yield replace(report, paused_until=until and until - self._skews[sender].ahead)
                case _:
                    yield report

    def _ask_time(self, sender: int) -> None:
        self._asked[sender] = time.monotonic_ns()
        self.tell(sender, messages.AskTime(self._asked[sender]))

    def _keep(self, sender: int, sent: Sent) -> None:
        try:
            self._spools[sender].add(sent.shifted(-self._skews[sender].ahead))
        except TokenrigError as error:
            self.error = self.error or error.message

    def _ending(self, sender: int) -> str:
        return self._bridge.ended(self._members[sender])

    def _effort(self, sender: int) -> float | None:
        return self._members[sender].vitals.effort

    def _end(self, sender: int) -> None:
        # This takes effect if the frozen process resumes, so it can't add load to a later level.
        self._bridge.terminate(self._members[sender])
