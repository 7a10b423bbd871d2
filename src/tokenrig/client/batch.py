"""Many conversations, a few at a time."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenrig.client.backend import Backend, whole_reply
from tokenrig.client.batch_progress import Progress
from tokenrig.client.batch_throttle import Throttle, is_spent
from tokenrig.client.partial_results import Result
from tokenrig.client.reply import Reply
from tokenrig.client.requests import chat_request
from tokenrig.client.resume_file import Journal, open_journal
from tokenrig.config.machine import raise_open_file_limit
from tokenrig.core.errors import OF_THE_REQUEST, TokenrigError

log = logging.getLogger("tokenrig")

_NOT_TAKEN = ("unsupported_parameter", "unsupported_value", "unknown_parameter")
_LEAST_STREAK = 32
# For the caller's own files, and ours besides the connections.
_OTHER_FILES = 128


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
        journal = None
        if batch.resume is not None:
            facts = batch.model, await backend.identity(batch.model), batch.options
            journal = stack.enter_context(open_journal(batch.resume, *facts, batch.conversations))
        resumed = journal.replies if journal else {}
        for index, reply in resumed.items():
            results[index] = reply
        if pending := [i for i in range(len(results)) if i not in resumed]:
            most = await backend.concurrency(batch.model, batch.concurrency)
            raise_open_file_limit(min(most, len(pending)) + _OTHER_FILES)
            await _Run(backend, batch, journal, pending, most, results).finish()
        return results


class _Run:
    def __init__(
        self,
        backend: Backend,
        batch: Batch,
        journal: Journal | None,
        pending: list[int],
        most: int,
        results: list[Result],
    ) -> None:
        self._backend, self._batch, self._journal = backend, batch, journal
        self._pending, self._senders = pending, min(most, len(pending))
        self._throttle = Throttle(most)
        self._results = results
        self._resumed = len(batch.conversations) - len(pending)
        self._answered = 0
        self._progress = Progress(len(batch.conversations), self._resumed, batch.progress)
        # The failures since the last reply that were not the fault of their conversations.
        self._streak = 0
        # A worker that crashes fails all that are open, and the next request starts another.
        self._patience = min(len(pending), max(_LEAST_STREAK, 3 * most))

    async def finish(self) -> None:
        queue = iter(self._pending)
        with self._progress:
            async with asyncio.TaskGroup() as senders:
                for _ in range(self._senders):
                    senders.create_task(self._send(queue))
        if (stop := self._throttle.stopped_by) is not None:
            # Raising would throw replies away. And what is left of a resumed batch may be just
            # the items that always fail.
            if not self._answered and (self._is_hopeless(stop) or not self._resumed):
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
                self._weigh(error)
            else:
                self._answered, self._streak = self._answered + 1, 0
            self._results[index] = result
            self._progress.done += 1
            self._keep(index, result)

    async def _ask(self, index: int) -> Reply:
        batch, backend = self._batch, self._backend
        messages = batch.conversations[index]
        request = chat_request(messages, batch.options, backend.limits, streamed=False)
        return await whole_reply(backend, batch.model, request)

    def _is_hopeless(self, error: TokenrigError) -> bool:
        return (
            error.status in (401, 404)
            or error.code == "wrong_task"
            or (error.param in self._batch.options and error.code in _NOT_TAKEN)
            or is_spent(error)
        )

    def _weigh(self, error: TokenrigError) -> None:
        # An option may suit some conversations and not others, as max_tokens does on vLLM.
        of_option = error.param in self._batch.options and not self._answered
        if error.status not in OF_THE_REQUEST or of_option:
            self._streak += 1
        if self._is_hopeless(error) or self._streak >= self._patience:
            self._throttle.stop(error)

    def _keep(self, index: int, result: Result) -> None:
        if self._journal is not None:
            try:
                self._journal.add(index, result)
            except TokenrigError as error:
                # For good: another line would turn a torn end into a broken middle.
                self._journal = None
                log.warning("%s The replies from here on are only in the result.", error)
                self._throttle.stop(error)
