"""Endless fuzz cases for the readers of streams, tool calls and datasets.

A reader may only refuse with one of our own errors. Streams and tool calls must also read the same
however they are split.
"""

import gzip
import io
import json
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import msgspec
import pyarrow
import pyarrow.parquet

from tests.support.api_streams import exchange
from tests.support.fuzzing.mutants import field_by_field, in_pieces, spoiled
from tests.support.fuzzing.valid_bodies import BODIES
from tests.support.fuzzing.valid_replies import REPLIES
from tests.support.replies import parse_pieces
from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.tool_formats import VERSIONS, any_version
from tokenrig.chat_format.tool_prompt import write_calls
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Generation, RawText, Tool
from tokenrig.loadtest.datasets.reader import read_rows
from tokenrig.loadtest.exchange import Sent
from tokenrig.loadtest.recording.measurement import RequestMeasurer
from tokenrig.loadtest.rows import Endpoint
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream.reader import ReplyReader

# The last argument of each is its input.
Cases = Iterator[partial[None]]
ROWS: list[Any] = [
    {"timestamp": 1.5, "prompt": "a", "system": "b", "max_tokens": 3, "stop": ["c"], "seed": 1},
    {"time": "2024-01-31 14:05:09.25+01:00", "instruction": "a", "input": "b"},
    {"timestamp": 5, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]},
    {"time": "14:05:09", "date": "2024-01-31", "turns": ["a", "b"]},
    {"offset_ms": 1, "conversations": [{"from": "human", "value": "a"}, {"from": "gpt"}]},
    *({"time": 1, "url": path, "body": body} for path, body in BODIES),
    *({"time": 1} | body for _, body in BODIES),
]
TABLES = [
    'sep=;\r\nTitle\r\n\r\ntime;prompt;top_p;tools\r\n1,5;"a\r\n""b";0,5;[]\r\nTotal;;;\r\n',
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,374,44\n",
    'date\ttime\tmessages\n2024-01-31\t14:05:09\t[{"role": "user", "content": "a"}]\n',
    "timestamp,prompt,max_tokens,temperature\n1706709909250,a,1 000,1e-1\n1706709909251,b,2,\n",
]


def encoded(value: object) -> bytes:
    return json.dumps(value).encode()


def streams(chance: random.Random) -> Cases:
    def framed(events: list[Any]) -> bytes:
        return b"".join(b"data: %b\n\n" % encoded(event) for event in events)

    def read(endpoint: str, data: bytes) -> None:
        yardstick = RequestMeasurer(
            SimpleNamespace(stream=True, endpoint=endpoint, model="m"), None
        )
        told = set()
        for reads in ([data], in_pieces(data, chance)):
            record = yardstick.measure(
                Sent(0, False, 0, 0, 0, 0, None, 0, 9, b"{}", exchange(reads))
            )
            told.add((record.outcome, record.output_tokens, record.finish_reason))
            if endpoint == "chat":
                request = Generation((RawText("a"),), top_logprobs=1)
                relay = ReplyReader(request, Secrets(), streamed=data[:1] != b"{")
                for piece in filter(lambda _: not relay.ended, (*filter(None, reads), b"")):
                    msgspec.msgpack.encode(relay.feed(piece))
        assert len(told) == 1, told

    samples = {}
    for endpoint, (events, whole) in REPLIES.items():
        samples[endpoint] = [framed(events), encoded(whole), b"event: error\r\ndata: [DONE]\r\r"]
        odd = [framed(mutant) for _, mutant in field_by_field(events)]
        for data in odd + [encoded(mutant) for _, mutant in field_by_field(whole)]:
            yield partial(read, endpoint, data)
    while True:
        endpoint = chance.choice(list(samples))
        data = spoiled(samples[endpoint], chance)
        yield partial(read, endpoint, data)


def tool_calls(chance: random.Random) -> Cases:
    given = {"a": 'é"\n\\', "b": [1.5, None, {"c": True}], "d": -2}
    kinds = {"a": {"type": "string"}, "b": {"type": "array"}, "d": {"type": "integer"}}
    tools = (Tool("f", parameters={"properties": kinds}), Tool("g"))
    formats = []
    for name, versions in VERSIONS.items():
        for version in (*versions, any_version(name)):
            texts = [write_calls(syntax, [("f", given), ("g", {})]) for syntax in version.calls]
            texts += [f"{one.open}a{one.close}{texts[0]}" for one in version.thoughts]
            texts.append("".join(sorted(version.markers)))
            formats.append((Expected(version, tools=tools), [text.encode() for text in texts]))

    def read(expected: Expected, text: str) -> None:
        whole = parse_pieces(expected, [text])
        assert parse_pieces(expected, in_pieces(text, chance)) == whole
        msgspec.json.encode(whole)

    while True:
        expected, samples = chance.choice(formats)
        text = spoiled(samples, chance).decode(errors="replace")
        yield partial(read, expected, text)


def datasets(chance: random.Random) -> Cases:
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:1]), parquet)
    lines, tables = list(map(encoded, ROWS)), [table.encode() for table in TABLES]
    samples = {
        "jsonl": [a + b"\n" + b for a, b in pairwise(lines[:5])],
        "json": [encoded(ROWS[:3]), encoded({"data": ROWS[:2]})],
        "csv": [*tables, TABLES[0].encode("utf-16")],
        "txt": tables,
        "csv.gz": [gzip.compress(table, mtime=0) for table in tables],
        "parquet": [parquet.getvalue()],
    }
    odd = [encoded(mutant) for row in ROWS for _, mutant in field_by_field(row)]

    def read(path: Path, data: bytes) -> None:
        path.write_bytes(data)
        how = {"timed": chance.random() < 0.5, "by_turn": chance.random() < 0.5}
        endpoint = chance.choice(get_args(Endpoint))
        try:
            list(read_rows(path, encoding=None, endpoint=endpoint, note=str.encode, **how))
        except InvalidInput as refusal:
            refusal.message.encode()

    with tempfile.TemporaryDirectory() as folder:
        while True:
            suffix = chance.choice(list(samples))
            data = spoiled(samples[suffix], chance)
            if chance.random() < 0.5:
                suffix, data = "jsonl", chance.choice(odd)
            yield partial(read, Path(folder, f"rows.{suffix}"), data)
