"""Starts and supervises the process of one run, whose own code is in `runner.py`.

The console holds the lock on the run's folder from the claim until the result is stored.
"""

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
from tokenrig.console.context import ConsoleContext
from tokenrig.console.queue.runner import Prepared, RunSpec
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
# `inherited` would drop these as secrets, because their names contain TOKEN.
_TOKENRIG_VARIABLES = (
    "TOKENRIG_CACHE",
    "TOKENRIG_DATABASE_URL",
    "TOKENRIG_ROW_MIB",
    "TIKTOKEN_CACHE_DIR",
)
# What PostgreSQL's and Ray's clients read, such as PGPASSWORD and RAY_AUTH_TOKEN.
_CLIENT_PREFIXES = ("PG", "RAY_")
_POLL_S = 0.2
_MEMORY_CHECK_S = 0.5
# A process that is still running this long after a stop is killed. Its spool is still stored.
_STOP_PATIENCE_S = 15
# At shutdown, the server waits only 5 s for the console.
_CLOSING_PATIENCE_S = 2
_SERVER_STOPPED = "The server was stopped before the run had ended."


class MemoryLimit:
    """The most resident memory that one run may use, with its senders."""

    def __init__(self, settings: ConsoleSettings) -> None:
        if settings.run_memory is None:
            self._bytes = total_memory() // (2 * settings.parallel_runs)
        else:
            self._bytes = read_size("run_memory", settings.run_memory)

    def excess(self, pid: int) -> str | None:
        """Returns the error to end the run with, if it is over the limit."""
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
    def __init__(self, context: ConsoleContext, job: Job, folder: RunFolder) -> None:
        self._context, self._job, self._folder = context, job, folder
        self._store = RunStore(context.database)
        self._kill_at = float("inf")
        self._began = self._interrupted = False
        self._refusal: str | None = None
        self._memory_limit, self._next_memory_check = MemoryLimit(context.setup.settings), 0.0

    def interrupt(self) -> None:
        self._interrupted = True
        self._folder.leave_note(CAUSE_NOTE, _SERVER_STOPPED)
        self._kill_within(_CLOSING_PATIENCE_S)

    async def supervise(self) -> None:
        """Runs the process to its end, and records how it ended.

        Call it on the main thread: a child inherits the priority of the thread that starts it.
        """
        with contextlib.closing(self._folder):
            try:
                ending = describe_exit(await self._run_process())
                cause = self._refusal or f"The run's process {ending}."
            except OSError as error:
                cause = self._refusal = f"The run's process could not start: {error.strerror}."
            await asyncio.to_thread(
                self._record_end, _SERVER_STOPPED if self._interrupted else cause
            )

    async def _run_process(self) -> int:
        environment = inherited(os.environ, _INHERITED) | {"TOKENRIG_HOME": str(self._context.home)}
        environment |= {
            k: v
            for k, v in os.environ.items()
            if k in _TOKENRIG_VARIABLES or k.startswith(_CLIENT_PREFIXES)
        }
        process, connection = spawn(_ENTRY, environment, own_session=True)
        try:
            reader, writer = await asyncio.open_unix_connection(sock=connection)
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                writer.write(frame(RunSpec.of(self._context.setup, self._job)))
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
                data = await asyncio.wait_for(reader.read(2**16), _POLL_S)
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
                # The process is exiting. Wait, since its own exit code says more than a kill would.
                await asyncio.sleep(0.01)

    async def _excess(self, pid: int) -> str | None:
        if time.monotonic() < self._next_memory_check:
            return None
        self._next_memory_check = time.monotonic() + _MEMORY_CHECK_S
        return await asyncio.to_thread(self._memory_limit.excess, pid)

    async def _must_end(self) -> bool:
        if self._interrupted or self._folder.read_note(STOP_NOTE) is not None:
            return True
        # Once the run has begun, it checks the database for a stop request itself.
        with contextlib.suppress(StoreError):
            if not self._began and await asyncio.to_thread(
                self._store.was_asked_to_stop, self._job.run_id
            ):
                self._folder.leave_note(STOP_NOTE, "")
                return True
        return False

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _record_end(self, cause: str) -> None:
        """Stores the outcome. If the database fails, it stays in the run's folder for recovery."""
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
