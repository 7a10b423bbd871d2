"""One request: what was sent, what came back, and when."""

import json
import re
from collections.abc import Iterator
from itertools import islice

import msgspec
import numpy

from tokenrig.console.context import Principal
from tokenrig.console.queue.visible_runs import VisibleRuns
from tokenrig.console.rendering import Page
from tokenrig.console.runs.paging import (
    LevelIndex,
    PageNumber,
    PageSize,
    Paging,
    Query,
    RequestNumber,
)
from tokenrig.console.runs.run_list import summary
from tokenrig.core.errors import NotFound
from tokenrig.loadtest.report.export_rows import ChunkRow, RequestRow, chunk_rows, request_row
from tokenrig.loadtest.report.page.chart import THIS_RUN, Chart, Series, rounded
from tokenrig.loadtest.report.page.timelines import thinned_places
from tokenrig.loadtest.result import Result, describe_load
from tokenrig.store.records import Record
from tokenrig.store.requests import RequestKey, RequestStore

_INLINE_DATA = re.compile(r"(data:[\w.+/\\-]{1,100};base64,)[A-Za-z0-9+/\\=]{200,}")
_PICTURE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
# The most characters that the pictures of one request may add to its page.
_ROOM_FOR_PICTURES = 2**21


class Message(msgspec.Struct, frozen=True):
    role: str
    text: str
    # `data:` URLs. Any other picture is only named in the text, so that none is fetched.
    pictures: list[str]


def abridged(body: str) -> str:
    """Indents a JSON body, and replaces each inline file with its size."""
    body = _without_data(body)
    try:
        return msgspec.json.format(body, indent=2)
    except (ValueError, RecursionError):
        return body


def messages(body: str) -> list[Message]:
    try:
        fields = msgspec.json.decode(body, type=dict[str, object])
    except (ValueError, RecursionError):
        # Redacting a key can cut through an escape sequence, which leaves invalid JSON.
        return []
    found, room = [], _ROOM_FOR_PICTURES
    for role, parts in _turns(fields):
        texts, pictures = [], []
        for part in parts:
            match _with_image_url(part):
                case str(text) | {"text": str(text)}:
                    texts.append(text)
                case {"image_url": {"url": str(url)}} | {"image_url": str(url)}:
                    if len(url) <= room and _PICTURE.fullmatch(url):
                        pictures.append(url)
                        room -= len(url)
                    else:
                        texts.append(f"[picture: {url}]")
                case _:
                    texts.append(json.dumps(part, ensure_ascii=False))
        found.append(Message(role, _without_data("\n".join(texts)), pictures))
    return found


def _with_image_url(part: object) -> object:
    """Converts an image of Anthropic's Messages API to the form of Chat Completions."""
    match part:
        case {"source": {"media_type": str(kind), "data": str(data)}}:
            return {"image_url": f"data:{kind};base64,{data}"}
        case {"source": {"url": str(url)}}:
            return {"image_url": url}
    return part


def _turns(fields: dict[str, object]) -> Iterator[tuple[str, list[object]]]:
    conversation = _parts(fields.get("messages"))
    for name in ("system", "instructions", "prompt", "input"):
        match fields.get(name):
            case [{"role": _}, *_] as items:
                conversation = [*items, *conversation]
            case [int(), *_] as token_ids:
                yield name, [token_ids]
            case given if given:
                yield name, _parts(given)
    for message in conversation:
        if isinstance(message, dict):
            parts = [*_parts(message.get("content")), *_parts(message.get("tool_calls"))]
            if "call_id" in message:
                parts = [message]
            yield str(message.get("role", "message")), parts


def _parts(content: object) -> list[object]:
    return content if isinstance(content, list) else [] if content is None else [content]


def _without_data(text: str) -> str:
    def size(found: re.Match[str]) -> str:
        return f"{found[1]}… ({(found.end() - found.end(1)) * 3 / 4000:,.1f} kB)"

    return _INLINE_DATA.sub(size, text)


class RequestQuery(Query, frozen=True):
    level: LevelIndex = 0
    warmup: bool = False
    number: RequestNumber = 0
    # These two choose a page of the request's chunks.
    page: PageNumber = 1
    size: PageSize = 100


class RequestDetail(msgspec.Struct, frozen=True, kw_only=True):
    request: RequestRow
    chunks: list[ChunkRow]
    paging: Paging
    charts: list[Chart]
    # The numbers of its neighbours in the same level or warm-up.
    previous: int | None
    next: int | None


class RequestDetailRoutes:
    def __init__(self, visible_runs: VisibleRuns, store: RequestStore) -> None:
        self._visible_runs, self._store = visible_runs, store

    def detail(self, principal: Principal, run_id: str, query: RequestQuery) -> RequestDetail:
        """Get one request of a run: its body, its reply, its log, and a page of its chunks."""
        return self._detail(self._visible_runs.visible(principal, run_id).result, query)

    def page(self, principal: Principal, run_id: str, query: RequestQuery) -> Page:
        entry = self._visible_runs.visible(principal, run_id)
        detail = self._detail(entry.result, query)
        row = detail.request
        variables = {
            "run": summary(entry),
            "query": query,
            "detail": detail,
            "load": describe_load(row.concurrency, row.rate),
            "messages": messages(row.request_body),
            "body": abridged(row.request_body),
        }
        return Page("runs/request.html", variables)

    def _detail(self, result: Result, query: RequestQuery) -> RequestDetail:
        key = RequestKey(query.level, query.warmup, query.number)
        if (record := self._store.one(result.id, key)) is None:
            raise NotFound("This run has no such request. Levels and requests count from 0.")
        paging = Paging.of(query.page, query.size, len(record.chunks.times_us))
        before, after = self._store.neighbours(result.id, key)
        return RequestDetail(
            request=request_row(result, record),
            chunks=list(islice(chunk_rows(result, record), paging.skip, paging.skip + paging.size)),
            paging=paging,
            charts=list(_charts(record)),
            previous=before.number if before else None,
            next=after.number if after else None,
        )


def _charts(record: Record) -> Iterator[Chart]:
    if not record.chunk_count:
        return
    times = numpy.array(record.chunks.times_us) / 1000
    gaps = numpy.diff(times)
    kept, axis = thinned_places(gaps), "ms since the request was sent"
    note = None
    if len(kept) < len(gaps):
        note = (
            f"{len(kept):,} of {len(gaps):,} gaps, with the longest and shortest of each stretch."
        )
    amounts = record.chunks.tokens or list(map(len, record.chunks.pieces()))
    unit = "tokens" if record.chunks.tokens else "characters"
    shown = numpy.union1d([0, len(times) - 1], numpy.append(kept, kept + 1))
    edges = rounded([0, *times[shown], max(times[-1], record.elapsed_ms)])
    so_far = Series(THIS_RUN, "steps", edges, rounded([0, *numpy.cumsum(amounts)[shown]]))
    yield Chart("arrival", "The reply as it came", axis, f"{unit} so far", [so_far])
    if len(gaps):
        points = Series(THIS_RUN, "points", rounded(times[kept + 1]), rounded(gaps[kept].round(3)))
        yield Chart("gaps", "Gap before each chunk", axis, "ms", [points], note)
