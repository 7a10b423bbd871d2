"""The saved tests, and who may see them."""

import msgspec
from msgspec.structs import replace

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.validation import check_fields, check_prompt_source
from tokenrig.console.uploads.upload_store import UploadStore
from tokenrig.core.errors import InvalidInput, NotFound
from tokenrig.store import tables
from tokenrig.store.documents import DocumentStore, StoredDocument


class _Named(msgspec.Struct):
    name: str


class SavedTestStore:
    def __init__(self, context: ConsoleContext) -> None:
        self._context, self._upload_store = context, UploadStore(context)
        self._documents = DocumentStore(context.database, tables.tests, Test)
        self._webhooks = DocumentStore(context.database, tables.webhooks, _Named)

    def all(self, principal: Principal) -> list[StoredDocument[Test]]:
        return self._documents.all() if principal.admin else self._documents.owned_by(principal.id)

    def visible(self, principal: Principal, test_id: str) -> StoredDocument[Test]:
        stored = self._documents.get(test_id)
        if stored is None or not principal.may_see(stored.owner_id):
            raise NotFound("There is no such test.")
        return stored

    def add(self, principal: Principal, test: Test) -> StoredDocument[Test]:
        self._check(principal, test, None)
        return self._documents.add(test, principal.id)

    def change(self, principal: Principal, test_id: str, test: Test) -> StoredDocument[Test]:
        self._check(principal, test, self.visible(principal, test_id).value)
        self._upload_store.sweep()
        self._documents.replace(test_id, test)
        return self.visible(principal, test_id)

    def duplicate(self, principal: Principal, test_id: str) -> StoredDocument[Test]:
        test = self.visible(principal, test_id).value
        return self._documents.add(replace(test, name=f"{test.name[:193]} (copy)"), principal.id)

    def remove(self, principal: Principal, test_id: str) -> None:
        self.visible(principal, test_id)
        self._upload_store.sweep()
        self._documents.remove(test_id)

    def webhook_names(self) -> dict[str, str]:
        return {stored.id: stored.value.name for stored in self._webhooks.all()}

    def _check(self, principal: Principal, test: Test, before: Test | None) -> None:
        check_fields(test, self._context, principal, before)
        if set(test.webhooks) - self.webhook_names().keys():
            raise InvalidInput("There is no such webhook. Choose another.", param="webhooks")
        check_prompt_source(test, self._context)
