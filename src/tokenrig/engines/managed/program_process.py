"""One process of a program, from its start on a private socket to its exit."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import secrets
import shutil
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tokenrig.config.settings import ModelSettings, seconds
from tokenrig.core.errors import TokenrigError, Unavailable
from tokenrig.engines.managed.client import NO_ROUTE, Client
from tokenrig.engines.managed.program import MODEL, Program
from tokenrig.engines.remote.connection import Upstream
from tokenrig.engines.remote.request import UNREACHABLE
from tokenrig.process.process_group import ProcessGroup
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.urls import ApiAddress

log = logging.getLogger("tokenrig")

_KEPT, _SHOWN, _CAUSES = 500, 10, 3
# An error that was logged longer ago than this belongs to some request, and did not cause the exit.
_RECENT_S = 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_CAUSE = re.compile(r"\b\w*(Error|Exception): .*|GGML_ASSERT.*")

# A socket's path has at most 103 bytes on macOS. vLLM names its own with 36 characters.
_LONGEST_PARENT = 40
SEE_LOG = "The log of tokenrig has"
_CHECKS = 20
# A connection breaks a moment before the end of the process is known.
_EXIT_LAG_S = 0.5
_EXAMINATION_S = 3


class LastLines:
    def __init__(self, model: str, secrets: Secrets) -> None:
        self._model = model
        self._secrets = secrets
        self._lines: deque[tuple[float, str]] = deque(maxlen=_KEPT)

    def add(self, raw: str) -> None:
        line = self._secrets.quote(_COLOUR.sub("", raw))
        if line and not (self._lines and self._lines[-1][1] == line):
            self._lines.append((time.monotonic(), line))
            log.debug("%s: %s", self._model, line)

    def report(self, what: str) -> None:
        """vLLM ends with a long traceback that says "see above", so earlier errors come first."""
        lines = list(self._lines.copy())
        if not lines:
            log.error("%s It printed nothing.", what)
            return
        last = [line for _, line in lines[-_SHOWN:]]
        earlier = (line for when, line in lines[:-_SHOWN] if when > lines[-1][0] - _RECENT_S)
        found = dict.fromkeys(cause[0] for line in earlier if (cause := _CAUSE.search(line)))
        causes = [cause for cause in found if not any(cause in line for line in last)][-_CAUSES:]
        log.error("%s Its last lines:", what)
        # The log would escape the newlines in a single record.
        for line in [*causes, "...", *last] if causes else last:
            log.error("  | %s", line)


@dataclass(frozen=True)
class ProcessSpec:
    model: str
    settings: ModelSettings
    command: list[str] = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)
    program: type[Program]

    @property
    def title(self) -> str:
        return f"the {self.settings.engine} of {self.model}"


class ProgramProcess:
    """Starts at once. Whoever makes one must close it."""

    def __init__(self, spec: ProcessSpec) -> None:
        settings, key = spec.settings, secrets.token_hex(24)
        self._spec = spec
        self._title = f"The {settings.engine} of {spec.model}"
        # Both programs leave routes open that their key doesn't cover. Only our own user can
        # enter this folder, and so reach any of them.
        self._folder = _private_folder()
        self._socket = self._folder / "http.sock"
        self._lines = LastLines(spec.model, _secrets(key, settings))
        self.client = Client(
            Upstream(
                spec.title,
                ApiAddress("http", "localhost", 80, "/v1"),
                MODEL,
                {"authorization": f"Bearer {key}"},
                retries=0,
                timeout=seconds(settings.timeout),
                idle_timeout=seconds(settings.idle_timeout),
                use_proxy=False,
                unreachable_remedy="Try again shortly.",
            ),
            self._socket,
            settings.slots,
        )
        program = spec.program
        private = {program.folder_variable: str(self._folder)}
        try:
            self._group = ProcessGroup(
                [*spec.command, program.socket_flag, str(self._socket)],
                {**spec.environment, **private, **settings.env, program.key_variable: key},
                self._lines.add,
            )
        except OSError as error:
            self._folder.rmdir()
            cause = f"{spec.command[0]} could not be run: {error.strerror}."
            raise Unavailable(f"{cause} Check that it runs from a shell.") from None
        self._users = 0
        # The health checks in a row during which it had work and showed no progress.
        self._silent_checks = 0
        self._is_hung = False
        self._dying = asyncio.Event()
        # Why it can no longer serve, once that is so.
        self.failure: TokenrigError | None = None
        self._failed = asyncio.Event()

    def resident_bytes(self) -> int:
        return self._group.resident_bytes()

    async def started(self) -> None:
        patience = seconds(self._spec.settings.start_timeout)
        ready, ended = map(asyncio.ensure_future, (self._ready(), self._group.ended()))
        try:
            await asyncio.wait([ready, ended], timeout=patience, return_when="FIRST_COMPLETED")
            if ended.done():
                raise self._reported(f"{ended.result()} before it was ready.")
            if not ready.done():
                raise self._reported(
                    f"was not ready in {patience:g} s, and was ended. If it is only slow, raise "
                    "start_timeout. If command is a script, it must pass on its arguments to a "
                    "program on this machine."
                )
            ready.result()
        finally:
            ready.cancel()
            ended.cancel()

    async def lost(self) -> None:
        """Watches it until it exits, hangs or is found dying."""
        watched = (self._group.ended(), self._hung(), self._dying.wait())
        watchers = list(map(asyncio.ensure_future, watched))
        try:
            await asyncio.wait(watchers, return_when="FIRST_COMPLETED")
        finally:
            for watcher in watchers:
                watcher.cancel()

    async def cause_of_loss(self) -> TokenrigError:
        how = "stopped serving and was ended"
        if self._is_hung:
            how = (
                f"made no progress for {seconds(self._spec.settings.step_timeout):g} s and was "
                "ended. If the model is only slow, raise step_timeout"
            )
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_LAG_S):
                    how = await self._group.ended()
        return self._reported(f"{how}.")

    @contextlib.asynccontextmanager
    async def in_use(self, *, computing: bool) -> AsyncIterator[None]:
        """Around a request. If the program's end made it fail, that becomes its error.

        Only a request that is `computing` is work: a program whose model hangs still tokenizes.
        """
        self._users += computing
        timed_out = False
        try:
            yield
        except TokenrigError as error:
            timed_out = error.status == 504
            if error.status >= 500 and not timed_out and self.failure is None:
                await self._examine()
            if self.failure is not None and error.status >= 500:
                raise Unavailable(self.failure.message) from None
            if error.status == 500:
                # This is the text of an exception in the program, which can hold anything.
                log.error("%s failed a request: %s", self._title, error.message)
                failed = f"{self._title} failed on this request. {SEE_LOG} the cause."
                raise TokenrigError(failed) from None
            raise
        finally:
            self._users -= computing
            # Silence adds up over requests that time out, or a lone client would never end a hang.
            if computing and not (self._users or timed_out):
                self._silent_checks = 0

    def note_progress(self) -> None:
        self._silent_checks = 0

    async def close(self, cause: TokenrigError, grace_s: float) -> None:
        """Its requests fail at once. It gets `grace_s` to free its shared memory."""
        self.failure = self.failure or cause
        self._failed.set()
        try:
            await self.client.close(self.failure)
        finally:
            try:
                await self._group.close(grace_s)
            finally:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _reported(self, what: str) -> Unavailable:
        """Its last lines can hold paths and other people's prompts, so only the log gets them."""
        self._lines.report(f"{self._title} {what}")
        return Unavailable(f"{self._title} {what} {SEE_LOG} its last lines.")

    async def _ready(self) -> None:
        pause = 0.02
        while (error := await self._check("/health", 5)) is not None:
            if isinstance(error, TokenrigError) and error.code == NO_ROUTE:
                raise error
            await asyncio.sleep(pause := min(pause * 1.2, 0.5))

    async def _examine(self) -> None:
        """After a request has failed. vLLM outlives its engine by seconds, failing every one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXAMINATION_S):
                # Twice, since one failure may be only that of an old connection.
                if await self._denies_health() and await self._denies_health():
                    self._dying.set()
                    await self._failed.wait()

    async def _denies_health(self) -> bool:
        try:
            await self.client.fetch("GET", "/health")
        except TokenrigError as error:
            # Any other failure to connect is ours, such as having no file descriptor left.
            gone = re.search("refused|reset|no such file", error.message)
            return error.code != UNREACHABLE or bool(gone)
        return False

    async def _hung(self) -> None:
        timeout = seconds(self._spec.settings.step_timeout)
        step_route = self._spec.program.step_route
        pause, unhealthy = timeout / _CHECKS, 0
        # Checks are counted in place of seconds, so that time in which we were suspended doesn't
        # count.
        while max(unhealthy, self._silent_checks) <= _CHECKS:
            # A prompt that is being read shows no progress to us, but the steps go on.
            stepping = step_route is not None and self._users > 0 and self._silent_checks > 0
            route = step_route if stepping and step_route else "/health"
            error, _ = await asyncio.gather(self._check(route, pause), asyncio.sleep(pause))
            answered = error is None
            if answered and stepping:
                self._silent_checks = 0
            elif self._users:
                self._silent_checks += 1
            # Its replies show that it lives, even when it is too busy for a check.
            lives = answered or (self._users > 0 and self._silent_checks <= 1)
            unhealthy = 0 if lives else unhealthy + 1
        self._is_hung = True

    async def _check(self, route: str, patience: float) -> TokenrigError | TimeoutError | None:
        try:
            async with asyncio.timeout(patience):
                await self.client.fetch("GET", route)
        except (TokenrigError, TimeoutError) as error:
            return error
        return None


def _secrets(key: str, settings: ModelSettings) -> Secrets:
    """Programs print their arguments, and one such as --hf-token holds a key."""
    words = [part for word in settings.args for part in word.split("=", 1)]
    return Secrets.of([key], extra=[settings.env, dict(itertools.pairwise(words))])


def _private_folder() -> Path:
    usual = tempfile.gettempdir()
    # llama-server takes a comma in its address for the start of another.
    fits = len(os.fsencode(usual)) <= _LONGEST_PARENT and "," not in usual
    parent = usual if fits else "/tmp"
    try:
        return Path(tempfile.mkdtemp(prefix="tokenrig-", dir=parent))
    except OSError as error:
        raise Unavailable(
            f"No folder for the program's socket could be made in {parent}: {error.strerror}. "
            "Set TMPDIR to a short path that can be written."
        ) from None
