"""Stores webhooks and delivers to them. URLs and secrets are decrypted only for a delivery."""

import asyncio
import contextlib
import threading
import time
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from tokenrig.console.context import ConsoleContext
from tokenrig.console.secret_store import SecretStore
from tokenrig.console.webhooks.delivery import Kind, post
from tokenrig.console.webhooks.message import Message
from tokenrig.core.errors import InvalidInput, NotFound, TokenrigError
from tokenrig.store import tables
from tokenrig.store.database import StoreError
from tokenrig.store.documents import DocumentStore, StoredDocument


class Delivery(msgspec.Struct, frozen=True):
    # Seconds since 1970.
    at: float
    # None if it arrived.
    error: str | None


class Webhook(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format, so a new field needs a default."""

    name: str
    kind: Kind
    host: str
    sealed_url: str
    sealed_secret: str | None = None
    last_delivery: Delivery | None = None


class WebhookStore:
    def __init__(self, context: ConsoleContext) -> None:
        self._documents = DocumentStore(context.database, tables.webhooks, Webhook)
        self._secret_store = SecretStore(context.home)
        self._changing = threading.Lock()

    def all(self) -> list[StoredDocument[Webhook]]:
        return sorted(
            self._documents.all(), key=lambda stored: (stored.value.name.casefold(), stored.id)
        )

    def find(self, webhook_id: str) -> StoredDocument[Webhook] | None:
        return self._documents.get(webhook_id)

    def get(self, webhook_id: str) -> StoredDocument[Webhook]:
        if (stored := self.find(webhook_id)) is None:
            raise NotFound("There is no such webhook. It may have been deleted.")
        return stored

    def add(self, name: str, kind: Kind, url: str, secret: str | None) -> StoredDocument[Webhook]:
        return self._documents.add(self._sealed(name, kind, url, secret), None)

    def change(
        self, webhook_id: str, name: str, kind: Kind, url: str | None, secret: str | None
    ) -> StoredDocument[Webhook]:
        """Without a new URL, the old secret is kept. A new URL replaces the secret too."""
        with self._changing:
            old = self.get(webhook_id).value
            if url is not None:
                new = self._sealed(name, kind, url, secret)
            else:
                old_secret = old.sealed_secret if kind == "feishu" else None
                sealed = self._sealed_secret(kind, secret) or old_secret
                new = replace(old, name=_name(name), kind=kind, sealed_secret=sealed)
            self._documents.replace(webhook_id, new)
        return self.get(webhook_id)

    def remove(self, webhook_id: str) -> None:
        self._documents.remove(self.get(webhook_id).id)

    async def deliver(self, stored: StoredDocument[Webhook], message: Message) -> Delivery:
        webhook, sealed = stored.value, stored.value.sealed_secret
        try:
            url = self._secret_store.open(webhook.sealed_url, "Its URL")
            secret = self._secret_store.open(sealed, "Its secret") if sealed else None
            error = await post(webhook.kind, url, secret, message)
        except TokenrigError as failure:
            error = failure.message
        delivery = Delivery(time.time(), error)
        await asyncio.to_thread(self._record_delivery, stored.id, delivery)
        return delivery

    def _record_delivery(self, webhook_id: str, delivery: Delivery) -> None:
        with self._changing, contextlib.suppress(StoreError):
            if stored := self.find(webhook_id):
                self._documents.replace(webhook_id, replace(stored.value, last_delivery=delivery))

    def _sealed(self, name: str, kind: Kind, url: str, secret: str | None) -> Webhook:
        return Webhook(
            name=_name(name),
            kind=kind,
            host=_host(url.strip()),
            sealed_url=self._secret_store.seal(url.strip()),
            sealed_secret=self._sealed_secret(kind, secret),
        )

    def _sealed_secret(self, kind: Kind, secret: str | None) -> str | None:
        if not (secret := (secret or "").strip()):
            return None
        if kind != "feishu":
            raise InvalidInput("Only Feishu takes a secret. Leave it empty.", param="secret")
        return self._secret_store.seal(secret)


def _name(name: str) -> str:
    if not name.strip():
        raise InvalidInput("Give the webhook a name, such as its group's.", param="name")
    return " ".join(name.split())


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        plain = url.isprintable() and " " not in url and parts.port != 0
        if plain and parts.scheme in ("http", "https") and parts.hostname:
            return parts.hostname
    except ValueError:
        pass
    raise InvalidInput(
        "This is not a webhook's URL. Paste all of it, from https:// or http:// on.", param="url"
    )
