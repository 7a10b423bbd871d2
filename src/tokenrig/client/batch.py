"""Many conversations, a few at a time: the loop, its rate after a 429, and its progress line."""

import asyncio
import contextlib
import functools
import logging
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from tokenrig.client.backend import Backend, whole_reply
from tokenrig.client.partial_results import Result
from tokenrig.client.reply import Reply
from tokenrig.client.requests import chat_request
from tokenrig.client.resume_file import ResumeFile, open_resume_file
from tokenrig.config.machine import raise_open_file_limit
from tokenrig.core.errors import OF_THE_REQUEST, TokenrigError

T = TypeVar("T")

_TRIES = 12
_FIRST_PAUSE_S = 0.25
_LONGEST_OWN_PAUSE_S = 60
# A longer wait, or only 429s for this long, means that a daily quota is used up. The batch stops.
_LONGEST_PAUSE_S = 600

log = logging.getLogger("tokenrig")

_UNSUPPORTED_CODES = ("unsupported_parameter", "unsupported_value", "unknown_parameter")
_MIN_FAILURE_LIMIT = 32
# File descriptors to allow besides the connections, for the caller's files and ours.
_OTHER_FILES = 128


class Progress:
    def __init__(self, total: int, resumed: int, wanted: bool | None) -> None:
        """If `wanted` is None, the line is shown only in a terminal or a notebook."""
        self.done, self.failed = resumed, 0
        self._total, self._resumed = total, resumed
        self._redraws = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._wanted = self._redraws if wanted is None else wanted
        self._began = time.monotonic()
        self._width = 0
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> "Progress":
        if self._wanted:
            self._tick()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._show(last=True)

    def _tick(self) -> None:
        self._show(last=False)
        self._timer = asyncio.get_running_loop().call_later(
            0.25 if self._redraws else 10, self._tick
        )

    def _show(self, *, last: bool) -> None:
        elapsed = time.monotonic() - self._began
        parts = [f"{self.done:,}/{self._total:,} ({100 * self.done // self._total}%)"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.done > self._resumed:
            rate = (self.done - self._resumed) / elapsed
            span = timedelta(seconds=round(elapsed if last else (self._total - self.done) / rate))
            parts += [f"{rate:,.2f} a second", f"took {span}" if last else f"{span} left"]
        line = ", ".join(parts)
        if self._redraws:
            self._width = max(self._width, len(line))
            line = "\r" + line.ljust(self._width)
        # A closed terminal must not fail the batch.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(line if self._redraws and not last else line + "\n")
            sys.stderr.flush()


def _is_out_of_quota(error: TokenrigError) -> bool:
    """Whether it is a 429 that no short wait will mend."""
    long = (error.retry_after or 0) > _LONGEST_PAUSE_S
    return error.status == 429 and (long or "insufficient_quota" in (error.code, error.kind))


class Throttle:
    """A 429 pauses everyone and halves the limit. Each round of successes raises it by one."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._limit = float(most)
        self._open = 0
        self._room = asyncio.Event()
        self._paused_until = 0.0
        self._pause = _FIRST_PAUSE_S
        # Requests that went out together are refused together, and count as one refusal.
        self._round = 0
        self._refused_since: float | None = None
        self.stopped_by: TokenrigError | None = None

    def stop(self, cause: TokenrigError) -> None:
        """Requests in flight go on. Waiting and later ones fail with the first cause given."""
        self.stopped_by = self.stopped_by or cause
        self._room.set()

    async def send(self, attempt: Callable[[], Awaitable[T]]) -> T:
        for _ in range(_TRIES - 1):
            try:
                return await self._try(attempt)
            except TokenrigError as error:
                if error.status != 429 or self.stopped_by:
                    raise
        return await self._try(attempt)

    async def _try(self, attempt: Callable[[], Awaitable[T]]) -> T:
        await self._wait_for_turn()
        self._open += 1
        sent_in = self._round
        try:
            result = await attempt()
        except TokenrigError as error:
            if error.status == 429:
                self._refused(sent_in, error)
            raise
        finally:
            self._open -= 1
            self._room.set()
        self._limit = min(self._most, self._limit + 1 / self._limit)
        self._pause, self._refused_since = _FIRST_PAUSE_S, None
        return result

    async def _wait_for_turn(self) -> None:
        while self.stopped_by is None:
            wait = self._paused_until - time.monotonic()
            if wait <= 0 and self._open < int(self._limit):
                return
            self._room.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait if wait > 0 else None):
                    await self._room.wait()
        raise self.stopped_by

    def _refused(self, sent_in: int, error: TokenrigError) -> None:
        now, pause = time.monotonic(), error.retry_after or 0
        self._refused_since = self._refused_since or now
        if _is_out_of_quota(error) or now - self._refused_since > _LONGEST_PAUSE_S:
            self.stop(error)
        if sent_in == self._round:
            self._round += 1
            self._limit = max(1, self._limit / 2)
            pause = pause or self._pause
            self._pause = min(2 * self._pause, _LONGEST_OWN_PAUSE_S)
        self._paused_until = max(self._paused_until, now + pause)


@dataclass(frozen=True)
class Batch:
    model: str
    conversations: Sequence[object]
    options: Mapping[str, Any]
    concurrency: int | None
    resume: Path | None
    progress: bool | None


async def run_batch(backend: Backend, batch: Batch, results: list[Result]) -> list[Result]:
    """Puts each result in its place as it comes, so that the caller has it whatever happens."""
    with contextlib.ExitStack() as stack:
        resume_file = None
        if batch.resume is not None:
            facts = batch.model, await backend.identity(batch.model), batch.options
            resume_file = stack.enter_context(
                open_resume_file(batch.resume, *facts, batch.conversations)
            )
        resumed = resume_file.replies if resume_file else {}
        for index, reply in resumed.items():
            results[index] = reply
        if pending := [i for i in range(len(results)) if i not in resumed]:
            most = await backend.concurrency(batch.model, batch.concurrency)
            raise_open_file_limit(min(most, len(pending)) + _OTHER_FILES)
            await _Run(backend, batch, resume_file, pending, most, results).finish()
        return results


class _Run:
    def __init__(
        self,
        backend: Backend,
        batch: Batch,
        resume_file: ResumeFile | None,
        pending: list[int],
        most: int,
        results: list[Result],
    ) -> None:
        self._backend, self._batch, self._resume_file = backend, batch, resume_file
        self._pending, self._senders = pending, min(most, len(pending))
        self._throttle = Throttle(most)
        self._results = results
        self._resumed = len(batch.conversations) - len(pending)
        self._answered = 0
        self._progress = Progress(len(batch.conversations), self._resumed, batch.progress)
        # The failures since the last reply that were not the fault of their conversations.
        self._streak = 0
        # A worker that crashes fails all that are open, and the next request starts another.
        self._failure_limit = min(len(pending), max(_MIN_FAILURE_LIMIT, 3 * most))

    async def finish(self) -> None:
        queue = iter(self._pending)
        with self._progress:
            async with asyncio.TaskGroup() as senders:
                for _ in range(self._senders):
                    senders.create_task(self._send(queue))
        if (stop := self._throttle.stopped_by) is not None:
            # Raising would throw replies away. And what is left of a resumed batch may be just
            # the items that always fail.
            if not self._answered and (self._affects_all(stop) or not self._resumed):
                raise stop
            if unsent := list(queue):
                log.warning("The batch stopped with %d not sent. %s", len(unsent), stop.message)
                for index in unsent:
                    self._results[index] = stop

    async def _send(self, queue: Iterator[int]) -> None:
        while self._throttle.stopped_by is None and (index := next(queue, None)) is not None:
            result: Result
            try:
                result = await self._throttle.send(functools.partial(self._ask, index))
            except TokenrigError as error:
                # Its frames would keep the whole request in memory.
                result, error.__context__ = error.with_traceback(None), None
                self._progress.failed += 1
                self._count_failure(error)
            else:
                self._answered, self._streak = self._answered + 1, 0
            self._results[index] = result
            self._progress.done += 1
            self._save(index, result)

    async def _ask(self, index: int) -> Reply:
        batch, backend = self._batch, self._backend
        messages = batch.conversations[index]
        request = chat_request(messages, batch.options, backend.limits, streamed=False)
        return await whole_reply(backend, batch.model, request)

    def _affects_all(self, error: TokenrigError) -> bool:
        return (
            error.status in (401, 404)
            or error.code == "wrong_task"
            or (error.param in self._batch.options and error.code in _UNSUPPORTED_CODES)
            or _is_out_of_quota(error)
        )

    def _count_failure(self, error: TokenrigError) -> None:
        # An option may suit some conversations and not others, as max_tokens does on vLLM.
        of_option = error.param in self._batch.options and not self._answered
        if error.status not in OF_THE_REQUEST or of_option:
            self._streak += 1
        if self._affects_all(error) or self._streak >= self._failure_limit:
            self._throttle.stop(error)

    def _save(self, index: int, result: Result) -> None:
        if self._resume_file is not None:
            try:
                self._resume_file.add(index, result)
            except TokenrigError as error:
                # Nothing more is written: a partial last line can be dropped, but not one that
                # other lines follow.
                self._resume_file = None
                log.warning("%s The replies from here on are only in the result.", error)
                self._throttle.stop(error)
