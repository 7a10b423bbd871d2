"""Notifies a test's webhooks when its runs start and end: in order, and never twice.

Events are found by reading the database. So an end is reported whichever process caused it, and no
run waits for a delivery.
"""

import asyncio
import logging
import time

import msgspec

from tokenrig.console.context import ConsoleContext
from tokenrig.console.webhooks.delivery import PATIENCE_S
from tokenrig.console.webhooks.message import Event, Message, about
from tokenrig.console.webhooks.webhook_store import Webhook, WebhookStore
from tokenrig.loadtest.result import Result
from tokenrig.store.database import StoreError
from tokenrig.store.documents import StoredDocument
from tokenrig.store.jobs import JobStore

log = logging.getLogger("tokenrig")

# After this time, the console that claimed a run has announced its start or has died.
_LEFT_TO_ITS_CONSOLE_S = PATIENCE_S + 5
_CLOSING_PATIENCE_S = 1.5


class _TestWebhooks(msgspec.Struct):
    """The one field of a saved test that is needed here."""

    webhooks: list[str] = []


class Notifier:
    def __init__(self, context: ConsoleContext, webhook_store: WebhookStore, console: str) -> None:
        self._webhook_store, self._console = webhook_store, console
        self._jobs, self._url = JobStore(context.database), context.setup.settings.url
        self._lock = asyncio.Lock()
        # Each delivery under way, oldest first, with its run's and its webhook's ids.
        self._sending: dict[asyncio.Task[None], tuple[str, str]] = {}

    async def catch_up(self) -> None:
        """Starts the deliveries that are due."""
        async with self._lock:
            due: list[tuple[str, StoredDocument[Webhook], Message]] = []
            try:
                await asyncio.to_thread(self._take_due, due)
            finally:
                for run_id, webhook, message in due:
                    ids = (run_id, webhook.id)
                    earlier = [task for task, its in self._sending.items() if its == ids]
                    task = asyncio.create_task(self._send(earlier, run_id, webhook, message))
                    self._sending[task] = ids
                    task.add_done_callback(self._sending.pop)

    async def close(self) -> None:
        await self.catch_up()
        if self._sending:
            await asyncio.wait(self._sending, timeout=_CLOSING_PATIENCE_S)
        for task in self._sending:
            task.cancel()
        await asyncio.gather(*self._sending, return_exceptions=True)

    def _take_due(self, due: list[tuple[str, StoredDocument[Webhook], Message]]) -> None:
        """Marks events as announced and appends their deliveries to `due`.

        The caller owns the list, so that it still has those deliveries if the database fails
        midway.
        """
        for run, job in self._jobs.unannounced(self._console, time.time() - _LEFT_TO_ITS_CONSOLE_S):
            result = Result.from_json(run.document)
            events: list[Event] = ["start"] if job.claimed_at and not job.announced else []
            if result.has_ended:
                events.append("end")
            chosen = dict.fromkeys(msgspec.json.decode(job.document, type=_TestWebhooks).webhooks)
            webhooks = list(filter(None, map(self._webhook_store.find, chosen)))
            if self._jobs.mark_announced(job, events[-1]):
                due += [(run.id, w, about(e, result, self._url)) for e in events for w in webhooks]

    async def _send(
        self,
        earlier: list[asyncio.Task[None]],
        run_id: str,
        webhook: StoredDocument[Webhook],
        message: Message,
    ) -> None:
        error: str | None = "The server was stopped first."
        try:
            if earlier:
                await asyncio.wait(earlier)
            error = (await self._webhook_store.deliver(webhook, message)).error
        finally:
            if error:
                line = f"The webhook '{webhook.value.name}' missed the {message.event}. {error}"
                await asyncio.to_thread(self._record_undelivered, run_id, line)

    def _record_undelivered(self, run_id: str, line: str) -> None:
        log.warning("Run %s: %s", run_id, line)
        try:
            self._jobs.add_undelivered(run_id, line)
        except StoreError as error:
            log.error("%s", error)
