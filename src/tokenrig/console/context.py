"""What every part of the console is given."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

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
