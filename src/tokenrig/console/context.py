"""What a route's handler is given: the console's shared parts, and who is asking."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tokenrig.core.scratch import scratch_in
from tokenrig.server.console_messages import Setup
from tokenrig.store.database import Database


@dataclass(frozen=True)
class Site:
    setup: Setup
    home: Path
    database: Database

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_in(self.home / "scratch")


class Person(msgspec.Struct, frozen=True, kw_only=True):
    # None where there are no users, and for the admin key. What these make, only admins see.
    id: str | None
    name: str
    admin: bool
    # What a page must send back with a change. None unless they came with a cookie.
    csrf_token: str | None = None

    def may_see(self, owner_id: str | None) -> bool:
        return self.admin or (owner_id is not None and owner_id == self.id)
