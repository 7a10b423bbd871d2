"""Stores the bytes of uploads in parts, and deletes uploads that nothing uses."""

from collections.abc import Iterable, Iterator

import sqlalchemy as sa

from tokenrig.store.database import Database
from tokenrig.store.schema import take_write_lock
from tokenrig.store.tables import jobs, runs, tests, upload_parts, uploads


class UploadParts:
    """Each part has a transaction of its own, so that a large file holds up no run's recording."""

    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def write(self, upload_id: str, parts: Iterable[bytes]) -> None:
        for number, content in enumerate(parts):
            with self._transaction() as connection:
                row = {"upload_id": upload_id, "number": number, "content": content}
                connection.execute(upload_parts.insert(), row)

    def read(self, upload_id: str) -> Iterator[bytes]:
        query = sa.select(upload_parts.c.content).where(upload_parts.c.upload_id == upload_id)
        number = 0
        while True:
            with self._transaction() as connection:
                content = connection.scalar(query.where(upload_parts.c.number == number))
            if content is None:
                return
            yield content
            number += 1

    def sweep(self, unused_since: float, now: float) -> None:
        """An upload's `updated_at` is when a sweep last found it in use."""
        unfinished = sa.exists().where(
            jobs.c.run_id == runs.c.id,
            runs.c.status.in_(("queued", "running")),
            jobs.c.document.contains(uploads.c.id),
        )
        used = sa.exists().where(tests.c.document.contains(uploads.c.id)) | unfinished
        stale = uploads.c.updated_at < unused_since
        with self._transaction() as connection:
            take_write_lock(connection)
            connection.execute(uploads.update().where(used).values(updated_at=now))
            ids = sa.select(uploads.c.id).where(stale)
            connection.execute(upload_parts.delete().where(upload_parts.c.upload_id.in_(ids)))
            connection.execute(uploads.delete().where(stale))
