"""Finishes a run whose tester was killed, or could not write to the store."""

import contextlib
import functools
import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable
from pathlib import Path

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.metrics.definitions import RATES
from tokenrig.loadtest.metrics.level import ClientLoad, summarize
from tokenrig.loadtest.metrics.result_builder import finalized, with_level, with_warnings
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.recording.measurement import RequestMeasurer
from tokenrig.loadtest.recording.recorder import Recorder
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.run_folder import (
    CAUSE_NOTE,
    RESULT_NOTE,
    STOP_NOTE,
    TOKENIZER_NOTE,
    RunFolder,
)
from tokenrig.loadtest.stored_result import damaged_result
from tokenrig.loadtest.tokenizer import Tokenizer
from tokenrig.store.database import StoreError
from tokenrig.store.records import CANCELLED, Chunks, Record
from tokenrig.store.runs import RUNNING, RunStore, StoredRun

# A run with no folder here belongs to another machine, or came with a copy of the database. It
# counts as dead after this long without a heartbeat.
_SILENCE_S = 300
_CAUSE = "The tester ended before the run did: it was killed, or its disk was full."
_UNWATCHED = "Requests in flight at the end are missing, as is the tester's lag in the last level."


def recover(home: Path, store: RunStore, run: StoredRun) -> Result:
    """Finishes the run if its tester has died. Otherwise returns its current result."""
    try:
        return _recover(home, store, run)
    except msgspec.DecodeError:
        return damaged_result(run)


def _recover(home: Path, store: RunStore, run: StoredRun) -> Result:
    folder = RunFolder.take_over(home, run.id)
    # While the database was unavailable, no tester could write its heartbeat.
    silent_s = time.time() - max(run.alive_at, store.database.away_at)
    if not RunFolder.exists(home, run.id) and silent_s > _SILENCE_S:
        try:
            folder = RunFolder.create(home, run.id)
        except TokenrigError:
            # The home folder is full or read-only, so the final result can be computed but not
            # stored.
            records = functools.partial(store.records, run.id)
            result = _with_last_levels(Result.from_json(run.document), records)
            return finalized(result, "interrupted", _CAUSE, ended_at=None)
    if folder is None:
        return Result.from_json(run.document)
    with contextlib.closing(folder):
        # The run may have ended after the caller read it and before we took the lock.
        (run,) = store.find(run.id) or [run]
        if run.status != RUNNING:
            folder.delete()
            return Result.from_json(run.document)
        return finish(folder, store, run)


def records_with_spool(
    home: Path, store: RunStore, run: StoredRun, level: int | None
) -> Generator[Record, None, None]:
    """The records of a run that has ended, including those that could not be stored."""
    if not RunFolder.exists(home, run.id):
        yield from store.records(run.id, level, transcripts=True)
        return
    folder = RunFolder.take_over(home, run.id)
    if folder is None:
        raise TokenrigError(f"Another command is storing run {run.id}. Try again in a moment.")
    with contextlib.closing(folder):
        (run,) = store.find(run.id) or [run]
        yield from _recorder(folder, store, run).records(level, transcripts=True)


def _recorder(folder: RunFolder, store: RunStore, run: StoredRun) -> Recorder:
    count_tokens = None
    if source := folder.read_note(TOKENIZER_NOTE):
        with contextlib.suppress(TokenrigError):
            count_tokens = Tokenizer(source).count
    yardstick = RequestMeasurer(Result.from_json(run.document).settings, count_tokens)
    return Recorder(store, run.id, folder.path, yardstick, run.cursor)


def finish(folder: RunFolder, store: RunStore, run: StoredRun) -> Result:
    """Stores the rest of a run whose tester has gone. The caller must hold the folder's lock."""
    folder.release_space()
    try:
        result = Result.from_json(folder.read_note(RESULT_NOTE) or "")
    except (msgspec.DecodeError, UnicodeError):
        # There is no such note, or a power cut has damaged it.
        result = Result.from_json(run.document)
    recorder = _recorder(folder, store, run)
    try:
        recorder.catch_up()
        result = _ended(result, recorder, folder)
        store.set_result(run.id, result.status, result.to_json())
    except StoreError as error:
        waiting = f"Part of the run waits in {folder.path} until it can be stored. {error}"
        return with_warnings(_ended(result, recorder, folder), waiting)
    folder.delete()
    return result


def _ended(result: Result, recorder: Recorder, folder: RunFolder) -> Result:
    if result.status != RUNNING:
        return result
    result = _with_last_levels(result, recorder.records)
    if folder.read_note(STOP_NOTE) is not None:
        return finalized(result, "stopped", None, ended_at=None)
    return finalized(result, "interrupted", folder.read_note(CAUSE_NOTE) or _CAUSE, ended_at=None)


def _with_last_levels(result: Result, records: Callable[[int], Iterable[Record]]) -> Result:
    for index in range(len(result.levels), len(result.settings.loads())):
        samples = Samples(records(index))
        result = with_level(result, samples, ClientLoad(), cut_short=True)
        if len(result.levels) == index:
            break
        if samples.outcomes.ok:
            result = _with_true_rates(result, index, samples, records(index))
    return with_warnings(result, _UNWATCHED)


def _with_true_rates(
    result: Result, index: int, samples: Samples, records: Iterable[Record]
) -> Result:
    """Recomputes the level's rates over the period for which every request has a record.

    Requests in flight when the tester was killed left no record, though the server had worked on
    them. They began within about the longest latency of the end, so the level is measured as if it
    had stopped that much earlier.
    """
    starts, elapsed_s = samples.every["start_s"], samples.every["elapsed_ms"] / 1000
    until_s = float((starts + elapsed_s).max() - samples.ok["latency_ms"].max() / 1000)
    known = Samples(_as_stopped(r, until_s) for r in records if r.start_s < until_s)
    if not known.outcomes.ok:
        return result
    as_if_stopped = summarize(result.settings, index, known, ClientLoad())
    rates = {metric.name: metric.of(as_if_stopped) for metric in RATES}
    level = msgspec.structs.replace(result.levels[index], **rates)
    return msgspec.structs.replace(result, levels=[*result.levels[:index], level])


def _as_stopped(record: Record, at_s: float) -> Record:
    age_ms = (at_s - record.start_s) * 1000
    if record.elapsed_ms <= age_ms:
        return record
    came = bisect_right(record.chunks.times_us, age_ms * 1000) if record.chunk_count else None
    return msgspec.structs.replace(
        record,
        outcome=CANCELLED,
        elapsed_ms=age_ms,
        chunk_count=came,
        output_tokens=None,
        chunks=Chunks(),
    )
