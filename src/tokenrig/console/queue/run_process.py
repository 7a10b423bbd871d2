"""The console's end of one run's process. It holds the run's folder from the claim to the end."""

import asyncio
import contextlib
import os
import re
import subprocess
import time

import psutil

from tokenrig.config.machine import total_memory
from tokenrig.config.settings import ConsoleSettings
from tokenrig.config.values import read_size, shown_size
from tokenrig.console.context import Site
from tokenrig.console.queue.runner import Assignment, Prepared
from tokenrig.loadtest.history import unstarted
from tokenrig.loadtest.recording.recovery import finish
from tokenrig.loadtest.result import Result, Status
from tokenrig.loadtest.run_folder import CAUSE_NOTE, RESULT_NOTE, STOP_NOTE, RunFolder
from tokenrig.process.channel import FrameReader, frame
from tokenrig.process.spawn import describe_exit, inherited, spawn
from tokenrig.store.database import StoreError
from tokenrig.store.jobs import Job
from tokenrig.store.runs import RUNNING, RunStore

_ENTRY = "tokenrig.console.queue.runner:run"
_INHERITED = re.compile(
    r"(PATH|HOME|TMPDIR|LANG|TZ)$|LC_|PYTHON|XDG_|HF_|SSL_|LD_|DYLD_|\w+_(PROXY|proxy|CA_BUNDLE)$"
)
# Their names look like secrets' to `inherited`.
_OURS = ("TOKENRIG_CACHE", "TOKENRIG_DATABASE_URL", "TOKENRIG_ROW_MIB", "TIKTOKEN_CACHE_DIR")
# What PostgreSQL's and Ray's clients read, such as PGPASSWORD and RAY_AUTH_TOKEN.
_OF_CLIENTS = ("PG", "RAY_")
_LOOK_S = 0.2
_WEIGH_S = 0.5
# A process that has not ended so long after a stop is killed. Its spool is stored all the same.
_STOP_PATIENCE_S = 15
# The server gives the console 5 s in all.
_CLOSING_PATIENCE_S = 2
_SERVER_STOPPED = "The server was stopped before the run had ended."


class Allowance:
    def __init__(self, settings: ConsoleSettings) -> None:
        if settings.run_memory is None:
            self._bytes = total_memory() // (2 * settings.parallel_runs)
        else:
            self._bytes = read_size("run_memory", settings.run_memory)

    def excess(self, pid: int) -> str | None:
        """The cause to end a run with, if its process and its senders hold too much."""
        held = 0
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            for each in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    held += each.memory_info().rss
        if held <= self._bytes:
            return None
        return (
            f"The run took over {shown_size(self._bytes)} of memory. Use fewer users, a lower rate "
            "or shorter prompts, or ask an admin to raise run_memory under [console]."
        )


class RunProcess:
    def __init__(self, site: Site, job: Job, folder: RunFolder) -> None:
        self._site, self._job, self._folder = site, job, folder
        self._store = RunStore(site.database)
        self._kill_at = float("inf")
        self._began = self._interrupted = False
        self._refusal: str | None = None
        self._allowance, self._weigh_at = Allowance(site.setup.settings), 0.0

    def interrupt(self) -> None:
        self._interrupted = True
        self._folder.leave_note(CAUSE_NOTE, _SERVER_STOPPED)
        self._kill_within(_CLOSING_PATIENCE_S)

    async def carry_out(self) -> None:
        """On the main thread, since a child inherits the priority of the thread that starts it."""
        with contextlib.closing(self._folder):
            try:
                ending = describe_exit(await self._run_process())
                cause = self._refusal or f"The run's process {ending}."
            except OSError as error:
                cause = self._refusal = f"The run's process could not start: {error.strerror}."
            await asyncio.to_thread(self._settle, _SERVER_STOPPED if self._interrupted else cause)

    async def _run_process(self) -> int:
        environment = inherited(os.environ, _INHERITED) | {"TOKENRIG_HOME": str(self._site.home)}
        environment |= {
            k: v for k, v in os.environ.items() if k in _OURS or k.startswith(_OF_CLIENTS)
        }
        process, connection = spawn(_ENTRY, environment, own_session=True)
        try:
            reader, writer = await asyncio.open_unix_connection(sock=connection)
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                writer.write(frame(Assignment.of(self._site.setup, self._job)))
                await self._follow(process, reader, writer)
        finally:
            process.kill()
            await asyncio.to_thread(process.communicate)
        return process.returncode

    async def _follow(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        frames = FrameReader[Prepared](Prepared)
        # The process's exit doesn't end the loop: a refusal that it sent may still be unread.
        while time.monotonic() < self._kill_at:
            data = None
            with contextlib.suppress(TimeoutError):
                data = await asyncio.wait_for(reader.read(2**16), _LOOK_S)
            if await self._must_end():
                if not self._began:
                    return
                self._kill_within(_STOP_PATIENCE_S)
            if excess := await self._excess(process.pid):
                self._refusal = excess
                return
            for prepared in frames.feed(data or b""):
                self._refusal, self._began = prepared.refusal, prepared.refusal is None
                writer.write(frame(self._began))
            if data == b"":
                if process.poll() is not None:
                    return
                # It is exiting, and its own code says more than that of our kill would.
                await asyncio.sleep(0.01)

    async def _excess(self, pid: int) -> str | None:
        if time.monotonic() < self._weigh_at:
            return None
        self._weigh_at = time.monotonic() + _WEIGH_S
        return await asyncio.to_thread(self._allowance.excess, pid)

    async def _must_end(self) -> bool:
        if self._interrupted or self._folder.read_note(STOP_NOTE) is not None:
            return True
        # Once it has begun, the run looks in the store for itself.
        with contextlib.suppress(StoreError):
            if not self._began and await asyncio.to_thread(
                self._store.was_asked_to_stop, self._job.run_id
            ):
                self._folder.leave_note(STOP_NOTE, "")
                return True
        return False

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _settle(self, cause: str) -> None:
        """What the store can't take now stays in the folder, for whoever looks next."""
        self._folder.leave_note(CAUSE_NOTE, cause)
        found = self._store.find(self._job.run_id)
        if not found or found[0].status != RUNNING:
            self._folder.delete()
            return
        if not self._began:
            ended = unstarted(Result.from_json(found[0].document), *self._early_ending(cause))
            self._folder.leave_note(RESULT_NOTE, ended.to_json())
        finish(self._folder, self._store, found[0])

    def _early_ending(self, cause: str) -> tuple[Status, str | None]:
        if self._folder.read_note(STOP_NOTE) is not None:
            return "stopped", None
        return ("failed", self._refusal) if self._refusal else ("interrupted", cause)
