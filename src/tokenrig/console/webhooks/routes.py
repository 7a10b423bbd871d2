"""The page of webhooks, and their API."""

import asyncio
from typing import Annotated

import msgspec
from msgspec import Meta

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.rendering import Page
from tokenrig.console.route import RequestSchema, Route
from tokenrig.console.webhooks.delivery import TITLES, Kind
from tokenrig.console.webhooks.message import TEST_MESSAGE
from tokenrig.console.webhooks.webhook_store import Delivery, Webhook, WebhookStore
from tokenrig.core.errors import InvalidInput
from tokenrig.store.documents import StoredDocument


class WebhookFields(RequestSchema, frozen=True, kw_only=True):
    name: Annotated[str, Meta(max_length=100)]
    kind: Kind
    url: Annotated[str, Meta(max_length=4096)] | None = None
    secret: Annotated[str, Meta(max_length=1024)] | None = None


class WebhookView(msgspec.Struct, frozen=True):
    id: str
    name: str
    kind: Kind
    # Only admins are shown these three.
    host: str | None = None
    signed: bool | None = None
    last_delivery: Delivery | None = None


class WebhookList(msgspec.Struct, frozen=True):
    webhooks: list[WebhookView]


def webhook_routes(context: ConsoleContext, webhook_store: WebhookStore) -> list[Route]:
    def page(principal: Principal) -> Page:
        variables = {"kinds": TITLES, "linked": context.setup.settings.url is not None}
        return Page("webhooks/list.html", {**variables, "webhooks": listing(principal).webhooks})

    def edit_page(webhook_id: str) -> Page:
        webhook = _view(webhook_store.get(webhook_id))
        return Page("webhooks/edit.html", {"kinds": TITLES, "webhook": webhook})

    def listing(principal: Principal) -> WebhookList:
        """List the webhooks that a test may notify."""
        return WebhookList([_view(stored, whole=principal.admin) for stored in webhook_store.all()])

    def add(body: WebhookFields) -> WebhookView:
        """Add a webhook. Its URL and secret are never shown again."""
        if body.url is None:
            raise InvalidInput("Give the URL that the service made for you.", param="url")
        return _view(webhook_store.add(body.name, body.kind, body.url, body.secret))

    def change(webhook_id: str, body: WebhookFields) -> WebhookView:
        """Change a webhook. Without a `url`, it keeps its URL and its secret."""
        return _view(webhook_store.change(webhook_id, body.name, body.kind, body.url, body.secret))

    def remove(webhook_id: str) -> WebhookView:
        """Delete a webhook. Tests that chose it run without it."""
        stored = webhook_store.get(webhook_id)
        webhook_store.remove(webhook_id)
        return _view(stored)

    async def try_out(webhook_id: str) -> Delivery:
        """Send a test message. The reply's `error` says why it did not arrive."""
        return await webhook_store.deliver(
            await asyncio.to_thread(webhook_store.get, webhook_id), TEST_MESSAGE
        )

    return [
        Route("GET", "/console/webhooks", page),
        Route("GET", "/console/webhooks/{webhook_id}", edit_page),
        Route("GET", "/api/webhooks", listing, "user"),
        Route("POST", "/api/webhooks", add),
        Route("PUT", "/api/webhooks/{webhook_id}", change),
        Route("DELETE", "/api/webhooks/{webhook_id}", remove),
        Route("POST", "/api/webhooks/{webhook_id}/try", try_out),
    ]


def _view(stored: StoredDocument[Webhook], *, whole: bool = True) -> WebhookView:
    webhook = stored.value
    if not whole:
        return WebhookView(stored.id, webhook.name, webhook.kind)
    signed = webhook.sealed_secret is not None
    return WebhookView(
        stored.id, webhook.name, webhook.kind, webhook.host, signed, webhook.last_delivery
    )
