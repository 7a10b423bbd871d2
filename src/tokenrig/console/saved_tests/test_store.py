"""The saved tests, and who may see them."""

import msgspec
from msgspec.structs import replace

from tokenrig.console.context import Person, Site
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.validation import check_fields, check_prompt_source
from tokenrig.console.uploads.upload_store import UploadStore
from tokenrig.core.errors import InvalidInput, NotFound
from tokenrig.store import tables
from tokenrig.store.documents import Documents, Kept


class _Named(msgspec.Struct):
    name: str


class SavedTestStore:
    def __init__(self, site: Site) -> None:
        self._site, self._upload_store = site, UploadStore(site)
        self._documents = Documents(site.database, tables.tests, Test)
        self._webhooks = Documents(site.database, tables.webhooks, _Named)

    def all(self, person: Person) -> list[Kept[Test]]:
        return self._documents.all() if person.admin else self._documents.owned_by(person.id)

    def visible(self, person: Person, test_id: str) -> Kept[Test]:
        kept = self._documents.get(test_id)
        if kept is None or not person.may_see(kept.owner_id):
            raise NotFound("There is no such test.")
        return kept

    def add(self, person: Person, test: Test) -> Kept[Test]:
        self._check(person, test, None)
        return self._documents.add(test, person.id)

    def change(self, person: Person, test_id: str, test: Test) -> Kept[Test]:
        self._check(person, test, self.visible(person, test_id).value)
        self._upload_store.sweep()
        self._documents.replace(test_id, test)
        return self.visible(person, test_id)

    def duplicate(self, person: Person, test_id: str) -> Kept[Test]:
        test = self.visible(person, test_id).value
        return self._documents.add(replace(test, name=f"{test.name[:193]} (copy)"), person.id)

    def remove(self, person: Person, test_id: str) -> None:
        self.visible(person, test_id)
        self._upload_store.sweep()
        self._documents.remove(test_id)

    def webhook_names(self) -> dict[str, str]:
        return {kept.id: kept.value.name for kept in self._webhooks.all()}

    def _check(self, person: Person, test: Test, before: Test | None) -> None:
        check_fields(test, self._site, person, before)
        if set(test.webhooks) - self.webhook_names().keys():
            raise InvalidInput("There is no such webhook. Choose another.", param="webhooks")
        check_prompt_source(test, self._site)
