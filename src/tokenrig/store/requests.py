"""Queries that select a few of a run's requests, without reading the chunks of the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from tokenrig.store.database import Database
from tokenrig.store.records import CANCELLED, OK, Record
from tokenrig.store.runs import paged, read_record
from tokenrig.store.tables import requests

# In a filter, this outcome matches any cause of failure.
FAILED = "failed"

_c = requests.c
_KEY = (_c.level, _c.warmup, _c.number)
_LIGHT = [column for column in _c if column.name not in ("run_id", "chunks", "transcript")]


class RequestKey(NamedTuple):
    level: int
    warmup: bool
    number: int

    @classmethod
    def of(cls, record: Record) -> "RequestKey":
        return cls(record.level, record.warmup, record.number)


class RequestFilter(NamedTuple):
    """Conditions on a run's requests. A field that is None matches any request."""

    run_id: str
    level: int | None = None
    warmup: bool | None = None
    outcome: str | None = None


class RequestStore:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def one(self, run_id: str, key: RequestKey) -> Record | None:
        """Returns one request, with its chunks and its transcript."""
        query = sa.select(*_LIGHT, _c.chunks, _c.transcript).where(*_at(run_id, key))
        with self._transaction() as connection:
            row = connection.execute(query).mappings().first()
        return None if row is None else read_record(run_id, row)

    def neighbours(
        self, run_id: str, key: RequestKey
    ) -> tuple[RequestKey | None, RequestKey | None]:
        """The one before and the one after, by number, in the same level or warm-up."""
        stage = _where(RequestFilter(run_id, key.level, key.warmup))
        queries = (
            sa.select(*_KEY).where(*stage, _c.number < key.number).order_by(_c.number.desc()),
            sa.select(*_KEY).where(*stage, _c.number > key.number).order_by(_c.number),
        )
        with self._transaction() as connection:
            before, after = (connection.execute(query.limit(1)).first() for query in queries)
        return RequestKey(*before) if before else None, RequestKey(*after) if after else None

    def count(self, selection: RequestFilter) -> int:
        with self._transaction() as connection:
            return connection.scalar(sa.select(sa.func.count()).where(*_where(selection))) or 0

    def page(
        self, selection: RequestFilter, by: str, *, descending: bool, skip: int, size: int
    ) -> list[Record]:
        """Returns records without chunks or transcripts. Those with no value for `by` come last."""
        column = _c[by].desc() if descending else _c[by].asc()
        order = [column.nulls_last() if _c[by].nullable else column, *_KEY]
        # Sorting keys alone, and then fetching a few rows, is several times as fast.
        keys = paged(sa.select(*_KEY).where(*_where(selection)).order_by(*order), skip, size)
        names = ("run_id", *RequestKey._fields)
        fetch = sa.select(*_LIGHT).where(*(_c[name] == sa.bindparam(name) for name in names))
        with self._transaction() as connection:
            return [
                Record(**row)
                for key in connection.execute(keys).mappings().all()
                for row in connection.execute(fetch, {"run_id": selection.run_id, **key}).mappings()
            ]

    def count_before(self, run_id: str, level: int, start_s: float) -> int:
        where = (*_where(RequestFilter(run_id, level)), _c.start_s < start_s)
        with self._transaction() as connection:
            return connection.scalar(sa.select(sa.func.count()).where(*where)) or 0

    def numbers_since(
        self, run_id: str, level: int, start_s: float, names: Sequence[str]
    ) -> list[tuple[Any, ...]]:
        """For each request from `start_s` on, returns the columns `names`, `succeeded` and
        `failed`.
        """
        query = sa.select(*(_c[name] for name in names), _c.outcome == OK, _failed()).where(
            *_where(RequestFilter(run_id, level)), _c.start_s >= start_s
        )
        with self._transaction() as connection:
            return list(map(tuple, connection.execute(query)))


def _at(run_id: str, key: RequestKey) -> list[sa.ColumnElement[bool]]:
    return [*_where(RequestFilter(run_id, key.level, key.warmup)), _c.number == key.number]


def _failed() -> sa.ColumnElement[bool]:
    return (_c.outcome != OK) & (_c.outcome != CANCELLED)


def _where(selection: RequestFilter) -> list[sa.ColumnElement[bool]]:
    return [
        _failed() if (name, value) == ("outcome", FAILED) else _c[name] == value
        for name, value in selection._asdict().items()
        if value is not None
    ]
