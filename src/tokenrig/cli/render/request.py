"""One stored request as plain text."""

import json
import re
import textwrap

from tokenrig.cli.render.columns import columns, one_line
from tokenrig.cli.render.text import printable
from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import json_text
from tokenrig.loadtest.history import History
from tokenrig.loadtest.report.export_rows import ChunkRow, RequestRow, chunk_rows, request_row
from tokenrig.loadtest.result import Result, describe_load
from tokenrig.store.records import Record

_FIELDS = (
    *("outcome", "detail", "http_status", "request_id", "finish_reason", "started_at"),
    *("user", "turn", "connect_ms", "ttft_ms", "tpot_ms", "latency_ms", "queue_ms", "prefill_ms"),
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "token_source"),
)
_CHUNK_TITLES = ("Index", "Time ms", "Gap ms", "Tokens", "Characters", "Text")


def find_request(history: History, result: Result, typed: str) -> Record:
    shape = re.fullmatch(r"(?:(\d{1,9}):)?(w?)(\d{1,18})", typed.strip())
    if shape is None:
        raise InvalidInput(
            f"--request '{typed}' is not LEVEL:NUMBER, such as 0:12, or 0:w3 for a warm-up request."
        )
    wanted = (bool(shape[2]), int(shape[3]))
    for record in history.records(result, int(shape[1] or 0), transcripts=True):
        if (record.warmup, record.number) == wanted:
            return record
    raise InvalidInput(
        f"Run {result.id} has no request {typed}. Levels and requests count from 0, and "
        "'tokenrig runs export' lists them."
    )


def request_json(result: Result, record: Record) -> str:
    document = {"request": request_row(result, record), "chunks": list(chunk_rows(result, record))}
    return json_text(document)


def render_request(result: Result, record: Record) -> str:
    row = request_row(result, record)
    chunks = list(map(_chunk_cells, chunk_rows(result, record)))
    steps = [(f"{step.at_ms:.3f} ms", step.step.replace("_", " ")) for step in row.steps]
    kind = "Warm-up request" if row.warmup else "Request"
    load = describe_load(row.concurrency, row.rate)
    sections = {
        f"{kind} {row.number} at {load} in run {row.run_id}": "\n".join(_field_lines(row)),
        "Steps": "\n".join(columns(steps, "><")),
        "Request body": row.request_body,
        "Reply headers": "\n".join(one_line(f"{k}: {v}") for k, v in row.reply_headers.items()),
        "Error body": row.error_body,
        "Reasoning": row.reasoning,
        "Reply": row.text,
        "Tool calls": row.tool_calls,
        "Chunks": "\n".join(columns([_CHUNK_TITLES, *chunks], ">>>>><")) if chunks else None,
    }
    return "\n\n".join(
        f"{title}\n{textwrap.indent(printable(text), '  ')}"
        for title, text in sections.items()
        if text
    )


def _field_lines(row: RequestRow) -> list[str]:
    values = {name: getattr(row, name) for name in _FIELDS}
    return columns([(k, _cell(v)) for k, v in values.items() if v is not None], "<<")


def _chunk_cells(chunk: ChunkRow) -> list[str]:
    parts = {"reasoning ": chunk.reasoning, "": chunk.text, "tool call ": chunk.tool_calls}
    held = [kind + json.dumps(text, ensure_ascii=False) for kind, text in parts.items() if text]
    numbers = (chunk.index, chunk.time_ms, chunk.gap_ms, chunk.tokens, chunk.characters)
    return [*map(_cell, numbers), " ".join(held)]


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
