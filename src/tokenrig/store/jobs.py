"""The queue. A job is the console's record of a run: its owner, its test and who claimed it."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import sqlalchemy as sa

from tokenrig.store.database import Database
from tokenrig.store.runs import QUEUED, REMOVED, RUNNING, StoredRun, paged
from tokenrig.store.schema import take_write_lock
from tokenrig.store.tables import jobs, runs, text_in, users

_RUN = [runs.c[name] for name in StoredRun._fields]
_SEARCHED = (
    runs.c.id,
    text_in(runs.c.document, "name"),
    text_in(runs.c.document, "settings", "model"),
)
_OLDEST_FIRST = (jobs.c.queued_at, jobs.c.run_id)


class Job(NamedTuple):
    run_id: str
    owner_id: str | None
    # These two are None if the job has no owner, or the owner has been removed.
    owner_name: str | None
    owner_disabled: bool | None
    test_id: str | None
    queued_at: float
    # JSON: the test as it was when the run was queued.
    document: str
    claimed_at: float | None
    announced: str | None
    undelivered: str | None


_OF_OWNER = {"owner_name": users.c.name, "owner_disabled": users.c.disabled}
_JOB = [_OF_OWNER[name] if name in _OF_OWNER else jobs.c[name] for name in Job._fields]


class RunFilter(NamedTuple):
    """Conditions on runs. A field that is None matches any run."""

    run_id: str | None = None
    owner_id: str | None = None
    test_id: str | None = None
    status: str | None = None
    # Part of a run's id, name or model.
    search: str | None = None

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        columns = (runs.c.id, jobs.c.owner_id, jobs.c.test_id, runs.c.status)
        asked = [c == value for c, value in zip(columns, self, strict=False) if value is not None]
        if self.search:
            asked.append(sa.or_(*(t.icontains(self.search, autoescape=True) for t in _SEARCHED)))
        return [runs.c.status != REMOVED, *asked]


class JobStore:
    def __init__(self, database: Database) -> None:
        self._transaction = database.transaction

    def add(
        self,
        run_id: str,
        result: str,
        test: str,
        *,
        owner_id: str | None,
        test_id: str | None,
        most: int,
    ) -> bool:
        """Queues a run. Returns False if its owner already has `most` runs queued."""
        with self._transaction() as connection:
            take_write_lock(connection)
            if _count(connection, runs.c.status == QUEUED, jobs.c.owner_id == owner_id) >= most:
                return False
            now = time.time()
            run = {"id": run_id, "status": QUEUED, "created_at": now, "alive_at": now}
            connection.execute(
                runs.insert().values(**run, stop_asked=False, document=result, cursor="{}")
            )
            job = {"run_id": run_id, "owner_id": owner_id, "test_id": test_id}
            connection.execute(jobs.insert().values(**job, queued_at=now, document=test))
        return True

    def claim(
        self, run_id: str, result: str, console: str, most: int, before_commit: Callable[[], None]
    ) -> bool:
        """Marks a queued run as running.

        Returns False if it has left the queue, or if `most` runs are running, counting those from
        the command line and from other consoles.
        """
        with self._transaction() as connection:
            take_write_lock(connection)
            if _count(connection, runs.c.status == RUNNING) >= most:
                return False
            now = time.time()
            start = runs.update().where(runs.c.id == run_id, runs.c.status == QUEUED)
            started = start.values(status=RUNNING, alive_at=now, document=result)
            if not connection.execute(started).rowcount:
                return False
            connection.execute(_update(run_id).values(claimed_by=console, claimed_at=now))
            before_commit()
        return True

    def was_claimed(self, run_id: str, result: str, console: str) -> bool:
        """Checks whether a claim was committed, after the connection was lost during its commit."""
        ours = (runs.c.id == run_id, runs.c.document == result, jobs.c.claimed_by == console)
        with self._transaction() as connection:
            take_write_lock(connection)
            return _count(connection, *ours) > 0

    def find(
        self, run_filter: RunFilter, offset: int = 0, limit: int | None = None
    ) -> list[tuple[StoredRun, Job | None]]:
        """Newest first. A run from the command line has no job."""
        query = _pairs(*run_filter.conditions()).order_by(
            runs.c.created_at.desc(), runs.c.id.desc()
        )
        with self._transaction() as connection:
            rows = map(_pair, connection.execute(paged(query, offset, limit)))
            return [(run, job if job.run_id else None) for run, job in rows]

    def count(self, run_filter: RunFilter) -> int:
        with self._transaction() as connection:
            return _count(connection, *run_filter.conditions())

    def next_queued(self) -> tuple[StoredRun, Job] | None:
        query = _pairs(runs.c.status == QUEUED).order_by(*_OLDEST_FIRST).limit(1)
        with self._transaction() as connection:
            return next(map(_pair, connection.execute(query).all()), None)

    def ahead_of(self, job: Job) -> int:
        earlier = sa.tuple_(*_OLDEST_FIRST) < (job.queued_at, job.run_id)
        with self._transaction() as connection:
            return _count(connection, runs.c.status == QUEUED, earlier)

    def unannounced(self, console: str, claimed_before: float) -> list[tuple[StoredRun, Job]]:
        """Returns the jobs whose start or end has not been announced to webhooks.

        Jobs that another console claimed after `claimed_before` are left to that console.
        """
        behind = sa.or_(
            jobs.c.announced.is_(None), (jobs.c.announced == "start") & (runs.c.status != RUNNING)
        )
        ours = sa.or_(
            jobs.c.claimed_by.is_(None),
            jobs.c.claimed_by == console,
            jobs.c.claimed_at < claimed_before,
        )
        query = _pairs(jobs.c.run_id.is_not(None), runs.c.status != QUEUED, behind, ours)
        with self._transaction() as connection:
            return list(map(_pair, connection.execute(query.order_by(*_OLDEST_FIRST))))

    def mark_announced(self, job: Job, event: str) -> bool:
        """Returns False if another console has announced an event since `job` was read."""
        change = _update(job.run_id).where(jobs.c.announced == job.announced)
        with self._transaction() as connection:
            return connection.execute(change.values(announced=event)).rowcount > 0

    def add_undelivered(self, run_id: str, line: str) -> None:
        lines = sa.func.coalesce(jobs.c.undelivered, "") + f"{line}\n"
        with self._transaction() as connection:
            connection.execute(_update(run_id).values(undelivered=lines))


def _count(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> int:
    query = sa.select(sa.func.count()).select_from(runs.outerjoin(jobs)).where(*conditions)
    return connection.execute(query).scalar_one()


def _pairs(*conditions: sa.ColumnElement[bool]) -> sa.Select[Any]:
    joined = runs.outerjoin(jobs).outerjoin(users, users.c.id == jobs.c.owner_id)
    return sa.select(*_RUN, *_JOB).select_from(joined).where(*conditions)


def _pair(row: sa.Row[Any]) -> tuple[StoredRun, Job]:
    return StoredRun(*row[: len(_RUN)]), Job(*row[len(_RUN) :])


def _update(run_id: str) -> sa.Update:
    return jobs.update().where(jobs.c.run_id == run_id)
