"""What handlers work with: the console's shared resources, and who sent the request."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tokenrig.core.scratch import scratch_in
from tokenrig.server.console_messages import Setup
from tokenrig.store.database import Database


@dataclass(frozen=True)
class ConsoleContext:
    """The server's settings, TOKENRIG_HOME and the database. A console has one."""

    setup: Setup
    home: Path
    database: Database

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_in(self.home / "scratch")


class Principal(msgspec.Struct, frozen=True, kw_only=True):
    """Who sent a request: a user, the holder of the admin key, or a local caller of an
    open server.
    """

    # None for anyone who is not a user. What they create has no owner, and only admins see it.
    id: str | None
    name: str
    admin: bool
    # The token that a page must send with every change. None unless the request used a cookie.
    csrf_token: str | None = None

    def may_see(self, owner_id: str | None) -> bool:
        return self.admin or (owner_id is not None and owner_id == self.id)
