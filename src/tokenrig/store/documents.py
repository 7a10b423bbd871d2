"""Reads and writes one of the tables whose rows are JSON documents with an owner."""

import secrets
import time
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
import sqlalchemy as sa

from tokenrig.store.database import Database

T = TypeVar("T")


@dataclass(frozen=True)
class StoredDocument(Generic[T]):
    id: str
    owner_id: str | None
    created_at: float
    updated_at: float
    value: T


class DocumentStore(Generic[T]):
    """`shape` is a stored format, so a field that is added to it needs a default."""

    def __init__(self, database: Database, table: sa.Table, shape: type[T]) -> None:
        self._transaction, self._table = database.transaction, table
        self._decoder = msgspec.json.Decoder(shape)

    def add(self, value: T, owner_id: str | None) -> StoredDocument[T]:
        now = time.time()
        stored = StoredDocument(secrets.token_hex(6), owner_id, now, now, value)
        row = {"id": stored.id, "owner_id": owner_id, "created_at": now, "updated_at": now}
        with self._transaction() as connection:
            connection.execute(self._table.insert().values(**row, document=_text(value)))
        return stored

    def get(self, id: str) -> StoredDocument[T] | None:
        return next(iter(self._where(self._table.c.id == id)), None)

    def all(self) -> list[StoredDocument[T]]:
        """Returns every document, the most recently changed first."""
        return self._where(sa.true())

    def owned_by(self, owner_id: str | None) -> list[StoredDocument[T]]:
        return self._where(self._table.c.owner_id == owner_id)

    def replace(self, id: str, value: T) -> None:
        change = self._table.update().where(self._table.c.id == id)
        with self._transaction() as connection:
            connection.execute(change.values(document=_text(value), updated_at=time.time()))

    def remove(self, id: str) -> None:
        with self._transaction() as connection:
            connection.execute(self._table.delete().where(self._table.c.id == id))

    def _where(self, condition: sa.ColumnElement[bool]) -> list[StoredDocument[T]]:
        query = self._table.select().where(condition).order_by(self._table.c.updated_at.desc())
        with self._transaction() as connection:
            return [
                StoredDocument(
                    r.id, r.owner_id, r.created_at, r.updated_at, self._decoder.decode(r.document)
                )
                for r in connection.execute(query)
            ]


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()
