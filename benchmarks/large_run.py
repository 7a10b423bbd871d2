"""A large run in the store, without the hours that sending it would take.

Its requests are made up: times from a seeded random generator, words from a list, and one in a
hundred refused. From there on it is the tester's own code that stores them, in the batches and the
order of a real run, and works out the level's figures and digests.
"""

import heapq
import itertools
import json
from collections.abc import Iterator

import numpy

from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.metrics.level import ClientLoad
from tokenrig.loadtest.metrics.result_builder import finalized, with_level
from tokenrig.loadtest.recording.result_writer import now
from tokenrig.loadtest.result import Result, Settings
from tokenrig.store.database import Database
from tokenrig.store.records import Chunks, Record, Transcript
from tokenrig.store.runs import RunStore

USERS = 256
_BATCH = 128
_FAILING = 100
_PROMPT_WORDS = 200
_SYLLABLES = ("an", "ber", "co", "de", "el", "for", "in", "li", "mo", "ne", "ra", "st", "ti", "us")
_WORDS = numpy.array([f" {a}{b}" for a, b in itertools.product(_SYLLABLES, repeat=2)], object)


def store_large_run(database: Database, run_id: str, requests: int, chunks: int) -> Result:
    """One level, which is the hardest case. It has at least `chunks` chunks."""
    store, seed = RunStore(database), list(run_id.encode())
    each = -(-chunks // (requests - requests // _FAILING))
    settings = Settings(
        url="http://127.0.0.1/v1/chat/completions",
        model="made-up",
        concurrency=(USERS,),
        requests=requests,
        max_tokens=each,
        slo=("ttft_p95<500ms", "errors<2%"),
    )
    result = Result(id=run_id, name=run_id, status="running", started_at=now(), settings=settings)
    store.create(run_id, result.to_json())
    records = _in_order_of_ending(numpy.random.default_rng(seed), requests, each)
    while batch := list(itertools.islice(records, _BATCH)):
        store.add_requests(run_id, batch, "{}")
    digesting = Digests(database)
    reading = digesting.read(result, 0, store.records(run_id, 0))
    result = with_level(result, reading.samples, ClientLoad(), cut_short=False)
    digesting.keep(result, 0, reading)
    result = finalized(result, "completed", None, ended_at=now())
    store.set_result(run_id, result.status, result.to_json())
    return result


def _in_order_of_ending(random: numpy.random.Generator, count: int, each: int) -> Iterator[Record]:
    in_flight: list[tuple[float, int, Record]] = []
    for number in range(count):
        start_s, user, turn = number / 1e4, number, 0
        if len(in_flight) == USERS:
            start_s, _, ended = heapq.heappop(in_flight)
            user, turn = ended.user, ended.turn + 1
            yield ended
        place = {"level": 0, "number": number, "user": user, "turn": turn, "start_s": start_s}
        record = _request(random, place, 0 if number % _FAILING == _FAILING - 1 else each)
        heapq.heappush(in_flight, (start_s + record.elapsed_ms / 1000, number, record))
    yield from (record for *_, record in sorted(in_flight))


def _request(random: numpy.random.Generator, place: dict[str, float], chunks: int) -> Record:
    words = _WORDS[random.integers(len(_WORDS), size=_PROMPT_WORDS + chunks)].tolist()
    prompt, texts = "".join(words[:_PROMPT_WORDS]), words[_PROMPT_WORDS:]
    body = json.dumps({"model": "made-up", "messages": [{"role": "user", "content": prompt}]})
    request_id = random.bytes(16).hex()
    headers = {"content-type": "text/event-stream", "x-request-id": request_id}
    ttft_ms = float(random.lognormal(5, 0.5))
    if not chunks:
        return Record(
            **place,
            outcome="http_429",
            detail="Too many requests.",
            http_status=429,
            request_id=request_id,
            elapsed_ms=ttft_ms / 10,
            transcript=Transcript(body.encode(), headers, '{"error": "Too many requests."}'),
        )
    gaps = random.lognormal(3, 0.4, chunks - 1)
    times = ttft_ms + numpy.append(0, gaps.cumsum())
    return Record(
        **place,
        http_status=200,
        request_id=request_id,
        finish_reason="length",
        first_byte_ms=ttft_ms / 2,
        ttft_ms=ttft_ms,
        first_answer_ms=ttft_ms,
        elapsed_ms=float(times[-1]) + 0.1,
        tpot_ms=float(gaps.mean()) if len(gaps) else None,
        longest_gap_ms=float(gaps.max()) if len(gaps) else None,
        input_tokens=_PROMPT_WORDS,
        output_tokens=chunks,
        max_tokens=chunks,
        token_source="usage",
        characters=sum(map(len, texts)),
        chunk_count=chunks,
        chunks=Chunks((1000 * times).astype(int).tolist(), texts, tokens=[1] * chunks),
        transcript=Transcript(body.encode(), headers),
    )
