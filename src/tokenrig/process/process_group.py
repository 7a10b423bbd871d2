"""Runs another program in its own process group, which can't outlive this process."""

import asyncio
import contextlib
import io
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from tokenrig.process.affinity import exclude_core
from tokenrig.process.spawn import describe_exit

# A watchdog shell that leads the group. Its standard input closes when we exit, even by SIGKILL,
# and it then kills the group. It also keeps the group's id from being reused while we may still
# signal it.
_WATCHDOG = (
    "/bin/sh",
    "-c",
    "trap '' TERM HUP INT; read _; kill -TERM 0; sleep 1; kill -KILL 0",
)
_LONGEST_LINE = 2**13
# A process that SIGKILL doesn't end is stuck in a driver, and waiting won't help.
_KILL_PATIENCE_S = 30


class ProcessGroup:
    """Starts the program, or raises `OSError`. `on_line` gets its output, on another thread."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], on_line: Callable[[str], None]
    ) -> None:
        self._watchdog = subprocess.Popen(
            _WATCHDOG,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
            process_group=0,
        )
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                process_group=self._watchdog.pid,
            )
        except BaseException:
            self._watchdog.kill()
            self._watchdog.communicate()
            raise
        exclude_core(None, self._process.pid)
        self._root = psutil.Process(self._process.pid)
        self._exited = asyncio.Event()
        self._closing: asyncio.Future[None] | None = None
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()
        threading.Thread(target=self._wait, args=(asyncio.get_running_loop(),), daemon=True).start()

    def resident_bytes(self) -> int:
        total = 0
        for process in self._tree():
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    async def ended(self) -> str:
        """Waits until the program has exited and its output is read. Describes the exit."""
        await self._exited.wait()
        return describe_exit(self._process.returncode)

    async def close(self, grace_s: float = 0) -> None:
        """Sends SIGTERM, then SIGKILL after `grace_s`. Returns when every process is gone."""
        if self._closing is None:
            self._closing = asyncio.get_running_loop().run_in_executor(None, self._end, grace_s)
        await asyncio.shield(self._closing)

    def _read(self, on_line: Callable[[str], None]) -> None:
        assert self._process.stdout is not None
        # Universal newlines, so that each state of a progress bar is a line.
        with io.TextIOWrapper(self._process.stdout, "utf-8", "replace") as output:
            starts_line = True
            while piece := output.readline(_LONGEST_LINE):
                if starts_line:
                    on_line(piece)
                starts_line = piece.endswith("\n")

    def _wait(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.wait()
        # Its children may keep the pipe open.
        self._reader.join(0.2)
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(self._exited.set)

    def _tree(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.Error:
            return []

    def _members(self) -> set[psutil.Process]:
        """Orphans are found by their group, and those that left the group by their parents."""
        found = set(self._tree())
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != self._watchdog.pid and os.getpgid(pid) == self._watchdog.pid:
                    found.add(psutil.Process(pid))
        return found

    def _end(self, grace_s: float) -> None:
        members = self._members()
        if grace_s:
            self._signal(signal.SIGTERM, members, grace_s)
        self._signal(signal.SIGKILL, members | self._members(), _KILL_PATIENCE_S)
        self._watchdog.communicate()
        self._reader.join(0.2)

    def _signal(self, number: int, members: set[psutil.Process], patience_s: float) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._watchdog.pid, number)
        for process in filter(_is_alive, members):
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) != self._watchdog.pid:
                    process.send_signal(number)
        deadline = time.monotonic() + patience_s
        while any(map(_is_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A zombie whose other threads are still exiting has not given its memory back yet.
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not ended
    except psutil.Error:
        return False
