"""The main loop of a sender process, which carries out the run's orders.

It also writes finished requests to the spool a few at a time, sends reports to the run, and
measures its own event loop's lag and CPU use.
"""

import asyncio
import contextlib
import gc
import os
import time
from array import array
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import monotonic_ns

import uvloop
from msgspec.structs import replace

from tokenrig.config.machine import raise_open_file_limit, total_memory
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import MS, SECOND, Exchange, Fault, Sent
from tokenrig.loadtest.recording.disk_guard import DiskGuard
from tokenrig.loadtest.recording.spool import SpoolWriter
from tokenrig.loadtest.sender import messages
from tokenrig.loadtest.sender.connection import Timeouts
from tokenrig.loadtest.sender.dialer import Dialer, Pool
from tokenrig.loadtest.sender.first_refusals import FirstRequests
from tokenrig.loadtest.sender.load_loops import make_load, sleep_until
from tokenrig.loadtest.sender.refusals import RefusalCheck
from tokenrig.loadtest.sender.sender import Echoer, Sender
from tokenrig.loadtest.workload.dataset_cache import DatasetCacheCopy, DatasetCacheFolder
from tokenrig.process.channel import Channel, FrameReader, frame
from tokenrig.protocol.secrets import Secrets

_PAUSE_S = 0.002
# After each pause, the outbox writes `_FEWEST` requests or 1/`_SHARE` of those waiting, whichever
# is more.
_FEWEST = 4
_SHARE = 64
# A request waits at most this long to be written. That bounds what is lost if the process is
# killed, besides the requests in flight.
_LONGEST_WAIT = SECOND // 2

# On a cluster, every write costs a call through Ray, so requests are batched for this long.
_GATHER_S = 0.05
MAX_BACKLOG_BYTES = 2**28

# The interval for measuring lag. It is long because each tick briefly takes a core from the server
# under test.
_TICK = 20 * MS
_SHORTEST_CPU_SAMPLE_S = 0.5
_MOST_UNCOLLECTED = 200_000

_PULSE_S = 0.5
_HEARTBEAT_S = 1
# The share of the machine's memory that all of its senders may use for replies in flight.
_MEMORY_SHARE = 1 / 4


class Outbox:
    def __init__(self, keep: Callable[[Sent], None], secrets: Secrets) -> None:
        self._keep, self._secrets = keep, secrets
        self._waiting: deque[Sent] = deque()
        self._filled = asyncio.Event()

    def put(self, sent: Sent) -> None:
        self._waiting.append(sent)
        self._filled.set()

    async def keep_writing(self) -> None:
        """Runs until it is cancelled, or until writing to the spool fails."""
        waiting = self._waiting
        while await self._filled.wait():
            await asyncio.sleep(_PAUSE_S)
            left = max(_FEWEST, len(waiting) // _SHARE)
            overdue = monotonic_ns() - _LONGEST_WAIT
            while waiting and (left > 0 or waiting[0].exchange.ended < overdue):
                self._write_one()
                left -= 1
            if not waiting:
                self._filled.clear()

    def flush(self) -> None:
        """Writes all that is waiting, and then raises any error.

        The spool starts a new file after an error, so this retries for as long as it makes
        progress.
        """
        failure, left = None, None
        while self._waiting:
            try:
                self._write_one()
            except TokenrigError as error:
                if left == len(self._waiting):
                    raise
                failure, left = error, len(self._waiting)
        if failure:
            raise failure

    def _write_one(self) -> None:
        sent, secrets = self._waiting[0], self._secrets
        body, exchange = secrets.hide_in_request(sent.body), sent.exchange.without(secrets)
        self._keep(replace(sent, body=body, exchange=exchange))
        self._waiting.popleft()


class Uplink:
    """Sends reports to the run. Writes are buffered, so a stalled run doesn't block the sender."""

    def __init__(self, outgoing: asyncio.StreamWriter) -> None:
        self._outgoing = outgoing
        self._gathered: list[bytes] = []

    @property
    def is_overloaded(self) -> bool:
        return self._outgoing.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES

    def add(self, sent: Sent) -> None:
        if not self._gathered:
            asyncio.get_running_loop().call_later(_GATHER_S, self._flush)
        self._gathered.append(frame(messages.FinishedRequest(sent)))

    def tell(self, report: messages.Report) -> None:
        """Sends a report, which arrives after every request that was added before it."""
        self._gathered.append(frame(report))
        self._flush()

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, []
        if gathered and not self._outgoing.is_closing():
            self._outgoing.writelines(gathered)


class LoopMonitor:
    """A context manager that measures the event loop's lag and CPU use while load is sent.

    It turns off the garbage collector, whose pauses would distort the measured times.
    """

    def __init__(self) -> None:
        # How late the loop was for each tick. A chunk arriving then would have waited as long.
        self.lags_ms = array("d")
        self.cpu_share: float | None = None

    def __enter__(self) -> None:
        self._collecting = gc.isenabled()
        gc.disable()
        self._loop = asyncio.get_running_loop()
        self._cpu, self._began = time.thread_time(), time.monotonic_ns()
        self._due = self._began + _TICK
        self._tick()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        wall_s = (self._note_lag() - self._began) / SECOND
        if wall_s >= _SHORTEST_CPU_SAMPLE_S:
            self.cpu_share = round((time.thread_time() - self._cpu) / wall_s, 4)
        if self._collecting:
            gc.enable()

    def _tick(self) -> None:
        now = self._note_lag()
        # Failed connections leave reference cycles, which must not pile up during a long level.
        if gc.get_count()[0] > _MOST_UNCOLLECTED:
            gc.collect(0)
        self._timer = self._loop.call_later(max(self._due - now, MS) / SECOND, self._tick)

    def _note_lag(self) -> int:
        now = time.monotonic_ns()
        # A long stall counts once for each tick that it delayed. Timers may fire 1 ms early.
        while self._due <= now + MS:
            self.lags_ms.append(max(0, now - self._due) / MS)
            self._due += _TICK
        return now


_OVERLOADED = (
    f"Over {MAX_BACKLOG_BYTES >> 20} MiB of replies waited on a node for the coordinator to take "
    "them. Lower the load, or run the coordinator on a less busy machine."
)


def run(channel: Channel) -> None:
    # Imported objects never become garbage, so collections needn't scan them.
    gc.freeze()
    uvloop.run(_obey(channel))


async def _obey(channel: Channel) -> None:
    incoming, outgoing = await asyncio.open_unix_connection(sock=channel.connection)
    orders: FrameReader[messages.Order] = FrameReader(messages.Order)
    uplink = Uplink(outgoing)
    async with asyncio.TaskGroup() as tasks:
        beating = tasks.create_task(_keep_beating(uplink))
        while data := await incoming.read(2**16):
            for order in orders.feed(data):
                if isinstance(order, messages.Setup):
                    post = _OrderHandler(order, uplink, tasks)
                else:
                    post.obey(order)
        beating.cancel()


async def _keep_beating(uplink: Uplink) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_S)
        uplink.tell(messages.Heartbeat())


class _OrderHandler:
    def __init__(self, setup: messages.Setup, uplink: Uplink, tasks: asyncio.TaskGroup) -> None:
        self._setup, self._uplink, self._tell, self._tasks = setup, uplink, uplink.tell, tasks
        raise_open_file_limit(setup.open_files)
        folder = Path(os.fsdecode(setup.folder)) if setup.folder else None
        self._dataset_cache = DatasetCacheFolder(folder) if folder else DatasetCacheCopy()
        self._spool = SpoolWriter(folder, setup.sender) if folder else None
        self._outbox = Outbox((self._spool or uplink).add, setup.secrets)
        # The run watches the disk too, but it may be suspended while its senders go on.
        self._disk = DiskGuard(folder.parent) if folder else DiskGuard()
        reply_bytes = int(_MEMORY_SHARE * total_memory() / setup.senders_on_machine)
        self._dialer = Dialer(setup.route, Timeouts(*setup.timeouts_s), reply_bytes)
        self._starts: asyncio.Queue[int] = asyncio.Queue()
        self._sending: asyncio.Task[None] | None = None

    def obey(self, order: messages.Order) -> None:
        match order:
            case messages.DatasetCachePiece() if isinstance(self._dataset_cache, DatasetCacheCopy):
                self._dataset_cache.add(order.file, order.data)
            case messages.AskTime():
                self._tell(messages.Time(order.asked, monotonic_ns()))
            case messages.Ask():
                self._tasks.create_task(self._ask(order.request))
            case messages.Prepare():
                self._begin(order)
            case messages.Go():
                self._starts.put_nowait(order.at)
            case messages.AcceptedElsewhere():
                self._trial.clear()
            case messages.Underway():
                self._opening.release()
            case messages.Stop() if self._sending:
                if order.discard:
                    self._opening.discard()
                self._sending.cancel()

    async def _ask(self, request: bytes) -> None:
        connection = await self._dialer.open()
        if isinstance(connection, Fault):
            self._tell(messages.Answer(Exchange(0, 0, fault=connection)))
            return
        await connection.send(request)
        self._tell(messages.Answer(connection.take_exchange()))
        connection.close()

    def _begin(self, stage: messages.Prepare) -> None:
        echoer = Echoer(self._tell) if self._setup.echo else None
        trial = self._trial = RefusalCheck(
            self._tell, passed=stage.trusted, endpoint=self._setup.endpoint
        )

        def keep(sent: Sent) -> None:
            trial.ended(sent.number, sent.exchange)
            self._outbox.put(sent)

        opening = self._opening = FirstRequests(
            self._setup, self._tell, keep, active=stage.may_restart
        )
        sender = Sender(self._setup, stage, Pool(self._dialer), trial, opening, echoer)
        vitals = LoopMonitor()
        self._sending = asyncio.create_task(self._send(stage, sender, vitals))
        self._tasks.create_task(self._supervise(self._sending, sender, vitals))

    async def _send(self, stage: messages.Prepare, sender: Sender, vitals: LoopMonitor) -> None:
        load = make_load(self._setup, stage, self._dataset_cache.open)
        if self._spool:
            self._spool.open()
        gc.collect()
        await load.prepare(sender)
        self._tell(messages.Ready())
        await sleep_until(start := await self._starts.get())
        async with asyncio.TaskGroup() as tasks:
            writing = tasks.create_task(self._outbox.keep_writing())
            with vitals:
                await load.drive(sender, start)
            await sender.opening.finish()
            writing.cancel()

    async def _supervise(
        self, sending: asyncio.Task[None], sender: Sender, vitals: LoopMonitor
    ) -> None:
        error: Exception | None = None
        with contextlib.closing(sender.pool):
            while not (await asyncio.wait([sending], timeout=_PULSE_S))[0]:
                sender.opening.settle()
                self._tell(sender.pulse())
                cause = _OVERLOADED if self._uplink.is_overloaded else self._disk.shortage()
                if cause and not error:
                    error = TokenrigError(cause)
                    sending.cancel()
        try:
            if not sending.cancelled():
                sending.result()
        except* TokenrigError as errors:
            error = errors.exceptions[0]
        sender.opening.release()
        try:
            self._outbox.flush()
        except TokenrigError as failure:
            error = failure
        budget = sender.budget
        self._tell(
            messages.Done(
                lags_ms=vitals.lags_ms.tobytes(),
                cpu_share=vitals.cpu_share,
                rows_reached=sender.rows_reached,
                tokens_spent=budget.spent if budget else 0,
                out_of_tokens=budget is not None and budget.ran_out,
                paused_until=sender.paused_until,
                error=str(error).encode(errors="backslashreplace").decode() if error else None,
            )
        )
