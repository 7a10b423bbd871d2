"""Runs with made-up timings, put straight into the store."""

import contextlib
import itertools

from tokenrig.config.machine import home_folder
from tokenrig.loadtest.metrics.level import ClientLoad, summarize
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.result import Result, Settings
from tokenrig.store.database import Database
from tokenrig.store.records import Chunks, Record, Transcript
from tokenrig.store.runs import RunStore

_serials = itertools.count()


def record(number, start_s, ttft_ms=100.0, gap_ms=10.0, texts=(" a",) * 5, level=0, **changes):
    """A successful streamed request, unless `changes` say otherwise."""
    times = [round(1000 * (ttft_ms + gap_ms * place)) for place in range(len(texts))]
    gap = gap_ms if len(texts) > 1 else None
    fields = {
        "http_status": 200,
        "finish_reason": "length",
        "first_byte_ms": 1.0,
        "ttft_ms": ttft_ms,
        "first_answer_ms": ttft_ms,
        "elapsed_ms": times[-1] / 1000,
        "tpot_ms": gap,
        "longest_gap_ms": gap,
        "input_tokens": 10,
        "output_tokens": len(texts),
        "token_source": "usage",
        "characters": len("".join(texts)),
        "chunk_count": len(texts),
        "chunks": Chunks(times, list(texts)),
        "transcript": Transcript(b'{"model":"m"}', {"x-request-id": "r"}),
    }
    return Record(level=level, number=number, start_s=start_s, **fields | changes)


def failure(number, start_s, outcome="http_429", detail="slow down", level=0, **changes):
    fields = {"elapsed_ms": 5.0, "http_status": 429, "transcript": Transcript(error_body=detail)}
    named = {"level": level, "number": number, "outcome": outcome, "detail": detail}
    return Record(**named, start_s=start_s, **fields | changes)


def store_run(records, name=None, warnings=(), effort=None, **settings):
    if "rate" not in settings and "trace" not in settings:
        settings.setdefault("concurrency", (1,))
    settings = Settings(**{"url": "http://host/v1/chat/completions", "model": "m"} | settings)
    records = sorted(records, key=lambda each: each.start_s)
    levels = [
        summarize(settings, i, Samples(r for r in records if r.level == i), effort or ClientLoad())
        for i in range(len(settings.loads()))
    ]
    result = Result(
        id=f"20260101-000000-{next(_serials):06x}",
        name=name,
        status="completed",
        started_at="2026-01-01T00:00:00+00:00",
        settings=settings,
        warnings=list(warnings),
        levels=levels,
    )
    with contextlib.closing(Database(home_folder())) as database:
        store = RunStore(database)
        store.create(result.id, result.to_json())
        store.add_requests(result.id, records, "{}")
        store.set_result(result.id, result.status, result.to_json())
    return result
