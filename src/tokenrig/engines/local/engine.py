"""The server's side of a worker: sends it requests, hands out its events, notices its end."""

import asyncio
import itertools
import logging
import os
from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar

import msgspec

from tokenrig.backends.engine_info import Activity, EngineInfo
from tokenrig.config.engine_specs import ENGINES, WorkerSpec
from tokenrig.config.settings import seconds
from tokenrig.core.capabilities import check_capabilities
from tokenrig.core.errors import Failure, InvalidInput, Unavailable
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Embedding, Generation, Prompt
from tokenrig.core.textfile import read_text
from tokenrig.engines.engine import EventStream, Launch, load_or_close
from tokenrig.engines.local.environment import worker_environment
from tokenrig.engines.stream import BufferedStream, Head
from tokenrig.inference import messages
from tokenrig.inference.messages import Answer, Broken, Claim, Failed, Loaded, Progress, Report
from tokenrig.models.locate import anchored
from tokenrig.process.affinity import CORES, exclude_core
from tokenrig.process.channel import FrameReader
from tokenrig.process.child import Child
from tokenrig.process.ray_placement import Node, Placement
from tokenrig.process.spawn import signal_in

log = logging.getLogger("tokenrig")

T = TypeVar("T")

_CHECKS = 20
_ON_A_NODE = "tokenrig.engines.local.ray_node:run"


def _worker_spec(engine: str) -> WorkerSpec:
    worker = ENGINES[engine].worker
    assert worker is not None, f"the spec of {engine} names no worker"
    return worker


def remedy_for(signal: str | None, engine: str) -> str | None:
    """Returns advice for a worker's death, or None if the signal was sent on purpose."""
    worker = _worker_spec(engine)
    other = f'engine = "{worker.alternative}"'
    match signal:
        case "SIGILL":
            rebuild = worker.rebuild_advice
            return f"It used an instruction that this CPU refused. {rebuild}. Or try {other}."
        case "SIGKILL":
            return (
                "Unless somebody killed it, the system ran out of memory. Lower cache_tokens or "
                "context, use smaller weights, or set memory_limit."
            )
        case "SIGBUS":
            return (
                "A file that it had mapped was cut short or could not be read. Check that the "
                "model's files and tokenrig's cache are not being rewritten, and that their disk "
                "is sound and not full."
            )
        case "SIGSEGV" | "SIGABRT" | "SIGFPE":
            return (
                f"The {engine} engine crashed, and may have logged why just before. Fetch the "
                f"model again in case it is damaged, or try {other}."
            )
    return None


async def start(launch: Launch) -> "LocalEngine":
    # The worker does its imports while the files are found.
    engine = LocalEngine(launch)
    await load_or_close(engine.load(), engine)
    return engine


class LocalEngine:
    info: EngineInfo

    def __init__(self, launch: Launch, worker: str | None = None) -> None:
        self.activity = Activity()
        self._launch = launch
        self._name = launch.name
        self._ids = itertools.count(messages.LOADING + 1)
        self._calls: dict[int, asyncio.Future[messages.Reply | Failed]] = {}
        self._streams: dict[int, BufferedStream] = {}
        # How many checks in a row have found no progress. None while the worker has no work.
        self._silent_checks: int | None = None
        self._started = False
        self._lost: str | None = None
        self._most_threads = self._threads = launch.settings.threads or launch.threads
        alone = launch.settings.workers == 1 and launch.ray_address is None
        spec = _worker_spec(launch.settings.engine)
        # Whether each of the worker's threads is bound to a core.
        self._bound = spec.uses_openmp and alone and 1 < self._threads == len(CORES)
        self._entry = worker or spec.entry
        reader = FrameReader[Report](Report)
        if launch.ray_address is None:
            environment = worker_environment(os.environ, every_core=self._bound)
            self._child = Child(self._entry, reader, self._receive, environment)
        else:
            placement = Placement(launch.ray_address, self._threads, launch.settings.gpus)
            self._child = Child(_ON_A_NODE, reader, self._receive, dict, placement)
        self._watchers: list[asyncio.Task[None]] = []
        self._waiting: asyncio.Timeout | None = None

    @property
    def node(self) -> Node | None:
        return self._child.node

    async def load(self) -> None:
        launch = self._launch
        await self._child.connect()
        self._watchers += map(asyncio.create_task, (self._watch_exit(), self._watch_progress()))
        if self.node is None:
            files = await self._unless_lost(launch.prepare(launch.settings))
            load = messages.Load(launch.settings, files, self._threads, launch.memory_limit)
        else:
            load = await self._prepare_on_node()
        answer = await self._call(messages.LOADING, load)
        while isinstance(answer, Claim):
            await self._unless_lost(launch.claim(answer.size, on_gpu=answer.on_gpu))
            answer = await self._call(messages.LOADING, messages.Granted())
        assert isinstance(answer, Loaded)
        if self._lost is not None:
            raise Unavailable(self._lost)
        self.info, self._started = answer.info, True
        for note in (*load.files.notes, *answer.notes):
            log.info("%s: %s", self._name, note)

    def resident_bytes(self) -> int:
        return self._child.resident_bytes()

    def use_threads(self, count: int) -> None:
        count = min(count, self._most_threads)
        if self._launch.settings.threads is None and count != self._threads:
            self._threads = count
            # Two bound workers would both have their main thread on the first core.
            shares = self._bound and count < self._most_threads
            self._child.send(messages.Threads(count, sorted(CORES) if shares else []))
            self._step_aside()

    async def generate(self, request: Generation) -> EventStream:
        # Under `auto`, the runtime checked the request before the engine was chosen.
        engine = self._launch.settings.engine
        check_capabilities(request, engine, ENGINES[engine].capabilities)
        id = next(self._ids)
        stream = self._streams[id] = BufferedStream(lambda: self._cancel(id))
        try:
            submit = messages.Submit(id, msgspec.structs.replace(request, extra={}))
            stream.head = Head((await self._ask(submit)).input_tokens)
        except BaseException:
            stream.close()
            raise
        return stream

    async def embed(self, request: Embedding) -> Vectors:
        id = next(self._ids)
        try:
            answer = await self._ask(messages.Embed(id, msgspec.structs.replace(request, extra={})))
        except asyncio.CancelledError:
            if self._lost is None:
                self._child.send(messages.Cancel(id))
            raise
        assert answer.vectors is not None
        return answer.vectors

    async def tokenize(
        self, prompt: Prompt, *, add_start: bool, request: Generation | None = None
    ) -> list[int]:
        command = messages.Tokenize(next(self._ids), prompt, add_start, request)
        return (await self._ask(command)).tokens

    async def detokenize(self, tokens: tuple[int, ...]) -> str:
        return (await self._ask(messages.Detokenize(next(self._ids), tokens))).text

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._lose(f"{self._name} was unloaded.")
        await self._child.close()

    async def _prepare_on_node(self) -> messages.Load:
        settings, template = self._launch.settings, None
        log.info("%s: placed on Ray's %s", self._name, self.node)
        settings = msgspec.structs.replace(settings, source=anchored(settings.source))
        if settings.chat_template is not None:
            template = await asyncio.to_thread(read_text, Path(settings.chat_template))
        try:
            answer = await self._call(messages.LOADING, messages.Fetch(settings, self._entry))
        except InvalidInput as error:
            cause = f"On Ray's {self.node}: {error.message}"
            raise type(error)(cause, param=error.param, code=error.code) from None
        assert isinstance(answer, messages.Fetched)
        return messages.Load(settings, answer.files, self._threads, None, template)

    async def _unless_lost(self, work: Awaitable[T]) -> T:
        """A download or a wait for room is cut short if the worker that it is for ends."""
        try:
            async with asyncio.timeout(None if self._lost is None else 0) as self._waiting:
                return await work
        except TimeoutError:
            if self._lost is None:
                raise
            raise Unavailable(self._lost) from None
        finally:
            self._waiting = None

    async def _ask(
        self, command: messages.Submit | messages.Embed | messages.Tokenize | messages.Detokenize
    ) -> Answer:
        answer = await self._call(command.id, command)
        assert isinstance(answer, Answer)
        return answer

    async def _call(self, id: int, command: messages.Command | messages.Fetch) -> messages.Reply:
        if self._lost is not None:
            raise Unavailable(self._lost)
        if self._silent_checks is None:
            self._set_busy(True)
        self._calls[id] = asyncio.get_running_loop().create_future()
        try:
            self._child.send(command)
            answer = await self._calls[id]
        finally:
            del self._calls[id]
        if isinstance(answer, Failed):
            raise answer.failure.to_error()
        return answer

    def _cancel(self, id: int) -> None:
        if self._streams.pop(id, None) is not None:
            self._child.send(messages.Cancel(id))

    def _receive(self, report: Report) -> None:
        streams = self._streams
        if isinstance(report, Progress):
            for id, events in report.events:
                if (stream := streams.get(id)) is not None:
                    stream.put(events)
                    if stream.complete:
                        del streams[id]
            self._silent_checks, self.activity = 0, report.activity
        elif isinstance(report, messages.Note):
            log.info("%s: %s", self._name, report.line)
        elif isinstance(report, Broken):
            self._lose(f"The worker of {self._name} failed. {report.cause}", True)
        else:
            if (call := self._calls.get(report.id)) is not None and not call.done():
                call.set_result(report)
            if isinstance(report, Failed) and report.id in streams:
                streams.pop(report.id).fail(report.failure.to_error())
            # Tokenizing is progress too, unless the model owes tokens to a request that it took.
            if report.id not in streams and all(id in self._calls for id in streams):
                self._silent_checks = 0
        if not streams and all(call.done() for call in self._calls.values()):
            self._set_busy(False)

    def _set_busy(self, busy: bool) -> None:
        self._silent_checks = 0 if busy else None
        self._step_aside()

    def _step_aside(self) -> None:
        """Keeps the server off the core of the worker's main thread, while the worker uses every
        core.

        With no core idle, Linux would wake the server there, and all the worker's other threads
        would have to wait.
        """
        if self._bound:
            crowded = self._silent_checks is not None and self._threads == self._most_threads
            exclude_core(min(CORES) if crowded else None)

    async def _watch_exit(self) -> None:
        how = await self._child.ended()
        then = "" if self._launch.settings.replicas else " The next request starts a new one."
        remedy = remedy_for(signal_in(how), self._launch.settings.engine)
        ending = f"The worker of {self._name} {how}." + (f" {remedy}" if remedy else "")
        self._lose(ending + then, True)

    async def _watch_progress(self) -> None:
        timeout = seconds(self._launch.settings.step_timeout)
        effort = None
        # This counts checks instead of reading the clock, so that the worker isn't blamed for a
        # time in which the server was suspended.
        while (self._silent_checks or 0) <= _CHECKS:
            await asyncio.sleep(timeout / _CHECKS)
            if self._silent_checks is not None:
                self._silent_checks += 1
                # A load has no steps to report, so any sign of life has to do.
                if not self._started and effort != (effort := self._child.effort()):
                    self._silent_checks = 0
        advice = "raise step_timeout" + (" or lower batch_tokens" if self._started else "")
        self._lose(
            f"The worker of {self._name} made no progress for {timeout:g} s and was ended. "
            f"If the model is only slow, {advice}.",
            True,
        )
        self._child.kill()

    def _lose(self, message: str, unexpected: bool = False) -> None:
        """Fails everything in flight. The first cause is the one that is kept."""
        if self._lost is not None:
            return
        self._lost = message
        if unexpected and self._started:
            self._launch.on_lost(message)
        failure = Failure.of(Unavailable(message))
        for id in {*self._calls, *self._streams}:
            self._receive(Failed(id, failure))
        if self._silent_checks is not None:
            self._set_busy(False)
        if self._waiting is not None:
            self._waiting.reschedule(0)
