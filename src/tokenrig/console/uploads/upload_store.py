"""Keeps uploads in the database, so that any console of a team can run a test."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.saved_tests.document import Test
from tokenrig.core.errors import NotFound
from tokenrig.store import tables
from tokenrig.store.documents import DocumentStore, StoredDocument
from tokenrig.store.uploads import UploadParts

Kind = Literal["dataset", "trace", "image"]

_PART_BYTES = 2**20
# Long enough for a form that was left open overnight.
GRACE_S = 24 * 3600


class Upload(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: Kind
    bytes: int
    media_type: str = "application/octet-stream"
    rows: int | None = None
    warnings: list[str] = []


class UploadStore:
    def __init__(self, context: ConsoleContext) -> None:
        self._documents = DocumentStore(context.database, tables.uploads, Upload)
        self._tests = DocumentStore(context.database, tables.tests, Test)
        self._parts = UploadParts(context.database)

    def add(self, upload: Upload, path: Path, owner_id: str | None) -> StoredDocument[Upload]:
        stored = self._documents.add(upload, owner_id)
        with path.open("rb") as file:
            self._parts.write(stored.id, iter(partial(file.read, _PART_BYTES), b""))
        return stored

    def get(self, upload_id: str) -> Upload:
        return self._find(upload_id, None).value

    def visible(self, principal: Principal, upload_id: str) -> StoredDocument[Upload]:
        """A user may see their own uploads, and any that an admin has put into their tests."""
        return self._find(upload_id, principal)

    def content(self, upload_id: str) -> Iterator[bytes]:
        return self._parts.read(upload_id)

    def write_out(self, upload_id: str, folder: Path) -> None:
        with (folder / self.get(upload_id).name).open("wb") as file:
            file.writelines(self.content(upload_id))

    def sweep(self) -> None:
        """Deletes uploads that have been unused for `GRACE_S`.

        Call it just before a test stops using an upload, so that the grace period starts then.
        """
        now = time.time()
        self._parts.sweep(now - GRACE_S, now)

    def _find(self, upload_id: str, principal: Principal | None) -> StoredDocument[Upload]:
        stored = self._documents.get(upload_id)
        if stored and (
            principal is None
            or principal.may_see(stored.owner_id)
            or upload_id in self._in_tests_of(principal)
        ):
            return stored
        raise NotFound("There is no such upload. Upload the file again.")

    def _in_tests_of(self, principal: Principal) -> set[str]:
        return {
            id for stored in self._tests.owned_by(principal.id) for _, id in stored.value.uploads()
        }
