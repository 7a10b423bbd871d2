"""The stored runs. A run whose tester has died is finished here, by whoever looks at it first."""

import time
from collections.abc import Iterator

from tokenrig.config.machine import home_folder
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.ending import ask_to_stop, remove
from tokenrig.loadtest.result import Result
from tokenrig.store.database import Database, StoreAway, StoreError
from tokenrig.store.records import Record
from tokenrig.store.runs import QUEUED, RUNNING, RunStore, StoredRun

LAST = "last"
_STOP_PATIENCE_S = 120


class History:
    """Use it in a `with`."""

    def __init__(self) -> None:
        self._home = home_folder()
        try:
            self._database = Database(self._home)
        except StoreAway:
            raise
        except StoreError:
            # The disk may be full.
            self._database = Database(self._home, alone=True)
        self._store = RunStore(self._database)

    def __enter__(self) -> "History":
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    @property
    def database(self) -> Database:
        return self._store.database

    def results(self, limit: int | None = None) -> list[Result]:
        """Newest first."""
        return [self._result(run) for run in self._store.find(limit=limit)]

    def result(self, typed: str) -> Result:
        """`typed` is an id, enough of its start, or `last`."""
        found = []
        if typed == LAST:
            found = self._store.find(limit=1)
        elif typed and typed.isprintable():
            found = self._store.find(typed, limit=2)
        if not found:
            raise InvalidInput(f"There is no run '{typed}'. 'tokenrig runs list' shows them.")
        if len(found) > 1:
            raise InvalidInput(f"Several runs' ids start with '{typed}'. Give more of the id.")
        return self._result(found[0])

    def records(
        self, result: Result, level: int | None = None, *, transcripts: bool = False
    ) -> Iterator[Record]:
        """In the order of their starts, warm-up requests included."""
        for run in self._store.find(result.id):
            if run.status == RUNNING and result.status != RUNNING:
                from tokenrig.loadtest.recording.recovery import records_with_spool

                return records_with_spool(self._home, self._store, run, level)
        return self._store.records(result.id, level, transcripts=transcripts)

    def stop(self, result: Result) -> Result:
        """Waits for the run to end."""
        if result.has_ended:
            raise InvalidInput(f"Run {result.id} is not running: it is {result.status}.")
        ask_to_stop(self._home, self._store, result)
        deadline = time.monotonic() + _STOP_PATIENCE_S
        while (result := self.result(result.id)).status == RUNNING:
            if time.monotonic() > deadline:
                raise TokenrigError(
                    f"Run {result.id} was asked to stop, and has not ended yet. It may be "
                    "suspended, or still storing its requests. Look again with 'runs show'."
                )
            time.sleep(0.05)
        return result

    def remove(self, result: Result) -> None:
        if result.status == RUNNING:
            raise InvalidInput(f"Run {result.id} is running. Use 'tokenrig runs stop' first.")
        if result.status == QUEUED:
            # It may be starting at this moment.
            self.stop(result)
        remove(self._home, self._store, result.id)

    def _result(self, run: StoredRun) -> Result:
        if run.status != RUNNING:
            return Result.from_json(run.document)
        from tokenrig.loadtest.recording.recovery import recover

        return recover(self._home, self._store, run)
