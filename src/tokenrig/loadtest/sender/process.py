"""A sender process: it carries out the run's orders, and does nothing else."""

import asyncio
import contextlib
import gc
import os
from pathlib import Path
from time import monotonic_ns

import uvloop

from tokenrig.config.machine import raise_open_file_limit, total_memory
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import Exchange, Fault, Sent
from tokenrig.loadtest.recording.disk_guard import DiskGuard
from tokenrig.loadtest.recording.spool import SpoolWriter
from tokenrig.loadtest.sender import messages
from tokenrig.loadtest.sender.connection import Timeouts
from tokenrig.loadtest.sender.dialer import Dialer
from tokenrig.loadtest.sender.dialer_pool import Pool
from tokenrig.loadtest.sender.first_requests import Opening
from tokenrig.loadtest.sender.load_loops import make_load
from tokenrig.loadtest.sender.load_loops_pace import sleep_until
from tokenrig.loadtest.sender.process_outbox import Outbox
from tokenrig.loadtest.sender.process_uplink import MAX_BACKLOG_BYTES, Uplink
from tokenrig.loadtest.sender.process_vitals import Vitals
from tokenrig.loadtest.sender.refusals import Trial
from tokenrig.loadtest.sender.sender import Sender
from tokenrig.loadtest.sender.sender_echo import Echoer
from tokenrig.loadtest.workload.dataset_cache import DeckCopy, DeckFolder
from tokenrig.process.channel import Channel, FrameReader

_PULSE_S = 0.5
_HEARTBEAT_S = 1
# Of the machine's memory, for the replies in flight in all of its senders.
_MEMORY_SHARE = 1 / 4
_OVERLOADED = (
    f"Over {MAX_BACKLOG_BYTES >> 20} MiB of replies waited on a node for the coordinator to take "
    "them. Lower the load, or run the coordinator on a less busy machine."
)


def run(channel: Channel) -> None:
    # What has been imported is never garbage, and collections needn't look through it.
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
                    post = _Post(order, uplink, tasks)
                else:
                    post.obey(order)
        beating.cancel()


async def _keep_beating(uplink: Uplink) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_S)
        uplink.tell(messages.Heartbeat())


class _Post:
    def __init__(self, setup: messages.Setup, uplink: Uplink, tasks: asyncio.TaskGroup) -> None:
        self._setup, self._uplink, self._tell, self._tasks = setup, uplink, uplink.tell, tasks
        raise_open_file_limit(setup.open_files)
        folder = Path(os.fsdecode(setup.folder)) if setup.folder else None
        self._deck = DeckFolder(folder) if folder else DeckCopy()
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
            case messages.DeckPiece() if isinstance(self._deck, DeckCopy):
                self._deck.add(order.file, order.data)
            case messages.AskTime():
                self._tell(messages.Time(order.asked, monotonic_ns()))
            case messages.Ask():
                self._tasks.create_task(self._ask(order.request))
            case messages.Prepare():
                self._begin(order)
            case messages.Go():
                self._starts.put_nowait(order.at)
            case messages.Clear():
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
        trial = self._trial = Trial(self._tell, passed=stage.trusted, endpoint=self._setup.endpoint)

        def keep(sent: Sent) -> None:
            trial.ended(sent.number, sent.exchange)
            self._outbox.put(sent)

        opening = self._opening = Opening(self._setup, self._tell, keep, active=stage.may_restart)
        sender = Sender(self._setup, stage, Pool(self._dialer), trial, opening, echoer)
        vitals = Vitals()
        self._sending = asyncio.create_task(self._send(stage, sender, vitals))
        self._tasks.create_task(self._oversee(self._sending, sender, vitals))

    async def _send(self, stage: messages.Prepare, sender: Sender, vitals: Vitals) -> None:
        load = make_load(self._setup, stage, self._deck.open)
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

    async def _oversee(self, sending: asyncio.Task[None], sender: Sender, vitals: Vitals) -> None:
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
