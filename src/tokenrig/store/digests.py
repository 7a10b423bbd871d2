"""Reads and writes digests, the cached summaries of levels, as opaque bytes."""

from collections.abc import Mapping

import sqlalchemy as sa

from tokenrig.store.database import Database
from tokenrig.store.runs import lock_run
from tokenrig.store.tables import digests


class DigestStore:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def get(self, run_id: str, level: int, kind: str) -> bytes | None:
        query = sa.select(digests.c.content).where(_of(run_id, level), digests.c.kind == kind)
        with self._transaction() as connection:
            content: bytes | None = connection.scalar(query)
        return content

    def kinds(self, run_id: str) -> set[tuple[int, str]]:
        """Returns the level and the kind of each digest that the run has."""
        query = sa.select(digests.c.level, digests.c.kind).where(digests.c.run_id == run_id)
        with self._transaction() as connection:
            return {(row.level, row.kind) for row in connection.execute(query)}

    def replace(self, run_id: str, level: int, contents: Mapping[str, bytes]) -> None:
        """Replaces all the digests of a level, including those of kinds that are no longer used."""
        key = {"run_id": run_id, "level": level}
        rows = [{**key, "kind": kind, "content": content} for kind, content in contents.items()]
        with self._transaction() as connection:
            lock_run(connection, run_id)
            connection.execute(digests.delete().where(_of(run_id, level)))
            connection.execute(digests.insert(), rows)


def _of(run_id: str, level: int) -> sa.ColumnElement[bool]:
    return (digests.c.run_id == run_id) & (digests.c.level == level)
