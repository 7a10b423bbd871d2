"""Reads and writes runs and their requests. Result documents and cursors are opaque text here."""

import logging
import math
import time
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from tokenrig.core.errors import TokenrigError
from tokenrig.store.database import Database
from tokenrig.store.records import Chunks, Record, Transcript
from tokenrig.store.tables import digests, jobs, requests, runs

log = logging.getLogger("tokenrig")

QUEUED = "queued"
RUNNING = "running"
# Marks a run that is being deleted. Its row is hidden, and is deleted after its requests.
REMOVED = "removed"

_Query = TypeVar("_Query", bound=sa.GenerativeSelect)

# Rows that are fetched together. One may hold a whole long reply.
_BATCH = 32
_REMOVED_AT_ONCE = 500
# The last two only break ties, so that reading can resume after any request.
_IN_ORDER = ("level", "start_s", "warmup", "number")
_pack = msgspec.msgpack.encode
_unpack_chunks = msgspec.msgpack.Decoder(Chunks).decode
_unpack_transcript = msgspec.msgpack.Decoder(Transcript).decode
# Damage can also change the type of a value in SQLite.
_UNREADABLE = (ValueError, TypeError, msgspec.DecodeError, zlib.error)


class StoredRun(NamedTuple):
    id: str
    status: str
    alive_at: float
    document: str
    cursor: str


_NEWEST_FIRST = (
    sa.select(*(runs.c[name] for name in StoredRun._fields))
    .where(runs.c.status != REMOVED)
    .order_by(runs.c.created_at.desc(), runs.c.id.desc())
)


class RunStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._transaction = database.transaction

    def create(self, run_id: str, document: str) -> None:
        now = time.time()
        row = {"id": run_id, "status": RUNNING, "created_at": now, "alive_at": now}
        with self._transaction() as connection:
            connection.execute(
                runs.insert().values(**row, stop_asked=False, document=document, cursor="{}")
            )

    def add_requests(self, run_id: str, records: Sequence[Record], cursor: str) -> None:
        """Stores the requests and the cursor in one transaction, and updates `alive_at`.

        So no request is stored twice, and the call may be repeated after `StoreAway`.
        """
        rows = [_row(run_id, record) for record in records]
        with self._transaction() as connection:
            if rows:
                connection.execute(_insert_requests(connection), rows)
            connection.execute(_update(run_id), {"cursor": cursor, "alive_at": time.time()})

    def show_life(self, run_id: str) -> None:
        """Records a heartbeat of the run's tester."""
        with self._transaction() as connection:
            connection.execute(_update(run_id), {"alive_at": time.time()})

    def set_result(self, run_id: str, status: str, document: str) -> None:
        """A run that has ended stays as it is."""
        change = _update(run_id).where(runs.c.status == RUNNING)
        with self._transaction() as connection:
            connection.execute(change, {"status": status, "document": document})

    def end_queued(self, run_id: str, status: str, document: str) -> bool:
        """Ends a run that has not started. Returns False if it is no longer queued."""
        change = _update(run_id).where(runs.c.status == QUEUED)
        with self._transaction() as connection:
            return connection.execute(change, {"status": status, "document": document}).rowcount > 0

    def ask_to_stop(self, run_id: str) -> None:
        with self._transaction() as connection:
            connection.execute(_update(run_id), {"stop_asked": True})

    def was_asked_to_stop(self, run_id: str) -> bool:
        with self._transaction() as connection:
            return bool(connection.scalar(sa.select(runs.c.stop_asked).where(runs.c.id == run_id)))

    def find(self, opening: str = "", limit: int | None = None) -> list[StoredRun]:
        """Returns the runs whose ids start with `opening`, newest first."""
        query = _NEWEST_FIRST.where(runs.c.id.istartswith(opening, autoescape=True))
        with self._transaction() as connection:
            return [StoredRun(*row) for row in connection.execute(paged(query, 0, limit))]

    def scan(self) -> Iterator[StoredRun]:
        """Every run, newest first, a few in memory at a time."""
        query = _NEWEST_FIRST.execution_options(yield_per=_BATCH)
        with self._transaction() as connection, connection.execute(query) as rows:
            for row in rows:
                yield StoredRun(*row)

    def with_status(self, status: str) -> list[StoredRun]:
        query = sa.select(*(runs.c[name] for name in StoredRun._fields))
        with self._transaction() as connection:
            return [StoredRun(*r) for r in connection.execute(query.where(runs.c.status == status))]

    def records(
        self,
        run_id: str,
        level: int | None = None,
        *,
        transcripts: bool = False,
        after: Record | None = None,
    ) -> Generator[Record, None, None]:
        """Yields a run's requests in the order in which they started, a few in memory at a time."""
        left_out = ("run_id",) if transcripts else ("run_id", "transcript")
        names = [column.name for column in requests.c if column.name not in left_out]
        query = sa.select(*(requests.c[name] for name in names)).where(requests.c.run_id == run_id)
        if level is not None:
            query = query.where(requests.c.level == level)
        order = [requests.c[name] for name in _IN_ORDER]
        if after is not None:
            query = query.where(sa.tuple_(*order) > tuple(getattr(after, n) for n in _IN_ORDER))
        query = query.order_by(*order).execution_options(yield_per=_BATCH)
        with self._transaction() as connection, connection.execute(query) as rows:
            for row in rows:
                yield read_record(run_id, dict(zip(names, row, strict=True)))

    def remove(self, run_id: str, patience_s: float = math.inf) -> None:
        """Hides a run at once, and deletes it in batches. After `patience_s`, call again
        to go on.
        """
        with self._transaction() as connection:
            connection.execute(_update(run_id), {"status": REMOVED})
            connection.execute(jobs.delete().where(jobs.c.run_id == run_id))
        deadline = time.monotonic() + patience_s
        while (began := time.monotonic()) < deadline and self._remove_some(run_id):
            # SQLite keeps no queue of writers. Only in a pause does another get its turn.
            time.sleep(min(1, time.monotonic() - began))

    def _remove_some(self, run_id: str) -> bool:
        """Deletes one batch of requests, and returns whether any of the run is left."""
        key = requests.primary_key.columns
        some = sa.select(*key).where(requests.c.run_id == run_id).limit(_REMOVED_AT_ONCE)
        with self._transaction() as connection:
            lock_run(connection, run_id)
            gone = connection.execute(requests.delete().where(sa.tuple_(*key).in_(some))).rowcount
            if gone < _REMOVED_AT_ONCE:
                connection.execute(digests.delete().where(digests.c.run_id == run_id))
                connection.execute(runs.delete().where(runs.c.id == run_id))
        return gone == _REMOVED_AT_ONCE


def read_record(run_id: str, row: Mapping[Any, Any]) -> Record:
    """Decodes a row of `requests`.

    A row with a transcript is read for display, so damage is reported in its `error_body` and the
    other requests stay readable. Any other row is read for metrics, so damage raises an error.
    """
    fields, damaged = dict(row), []
    try:
        fields["chunks"] = _unpack_chunks(row["chunks"])
    except _UNREADABLE:
        fields["chunks"] = Chunks()
        damaged.append("chunks")
    if "transcript" in row:
        try:
            fields["transcript"] = _unpack_transcript(zlib.decompress(row["transcript"]))
        except _UNREADABLE:
            fields["transcript"] = Transcript()
            damaged.append("body and headers")
    if damaged:
        message = (
            f"The stored {', '.join(damaged)} of request {row['level']}:{'w' * row['warmup']}"
            f"{row['number']} in run {run_id} are damaged. Restore the database from a backup."
        )
        if "transcript" not in row:
            raise TokenrigError(message)
        log.warning("%s", message)
        fields["transcript"] = msgspec.structs.replace(fields["transcript"], error_body=message)
    return Record(**fields)


def lock_run(connection: sa.Connection, run_id: str) -> None:
    """Makes other writers of this run wait for our commit, as SQLite does for all writers
    anyway.
    """
    connection.execute(sa.select(runs.c.id).where(runs.c.id == run_id).with_for_update())


def paged(query: _Query, skip: int, size: int | None) -> _Query:
    return query.offset(_wide(skip)).limit(None if size is None else _wide(size))


def _wide(number: int) -> sa.BindParameter[int]:
    """Binds a 64-bit integer. SQLAlchemy would otherwise declare it to PostgreSQL as 32 bits."""
    return sa.literal(min(number, 2**62), sa.BigInteger)


def _insert_requests(connection: sa.Connection) -> sa.Insert:
    if connection.dialect.name == "sqlite":
        return requests.insert()
    from sqlalchemy.dialects.postgresql import insert

    return insert(requests).on_conflict_do_nothing()


def _update(run_id: str) -> sa.Update:
    return runs.update().where(runs.c.id == run_id)


def _row(run_id: str, record: Record) -> dict[str, Any]:
    # SQLite makes NaN null. PostgreSQL would keep it, and sort it above every number.
    fields = msgspec.structs.asdict(record).items()
    row = {k: None if type(v) is float and math.isnan(v) else v for k, v in fields}
    row["run_id"] = run_id
    row["chunks"] = _pack(record.chunks)
    row["transcript"] = zlib.compress(_pack(record.transcript or Transcript()), 1)
    return row
