"""Keeps uploads in the database, so that any console of a team can run a test."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from tokenrig.console.context import Person, Site
from tokenrig.console.saved_tests.document import Test
from tokenrig.core.errors import NotFound
from tokenrig.store import tables
from tokenrig.store.documents import Documents, Kept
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
    def __init__(self, site: Site) -> None:
        self._documents = Documents(site.database, tables.uploads, Upload)
        self._tests = Documents(site.database, tables.tests, Test)
        self._parts = UploadParts(site.database)

    def add(self, upload: Upload, path: Path, owner_id: str | None) -> Kept[Upload]:
        kept = self._documents.add(upload, owner_id)
        with path.open("rb") as file:
            self._parts.write(kept.id, iter(partial(file.read, _PART_BYTES), b""))
        return kept

    def get(self, upload_id: str) -> Upload:
        return self._find(upload_id, None).value

    def visible(self, person: Person, upload_id: str) -> Kept[Upload]:
        """An admin may have put a file of their own into someone's test."""
        return self._find(upload_id, person)

    def content(self, upload_id: str) -> Iterator[bytes]:
        return self._parts.read(upload_id)

    def write_out(self, upload_id: str, folder: Path) -> None:
        with (folder / self.get(upload_id).name).open("wb") as file:
            file.writelines(self.content(upload_id))

    def sweep(self) -> None:
        """Call it before a test lets go of an upload, so that the grace period starts then."""
        now = time.time()
        self._parts.sweep(now - GRACE_S, now)

    def _find(self, upload_id: str, person: Person | None) -> Kept[Upload]:
        kept = self._documents.get(upload_id)
        if kept and (
            person is None
            or person.may_see(kept.owner_id)
            or upload_id in self._in_tests_of(person)
        ):
            return kept
        raise NotFound("There is no such upload. Upload the file again.")

    def _in_tests_of(self, person: Person) -> set[str]:
        return {id for kept in self._tests.owned_by(person.id) for _, id in kept.value.uploads()}
