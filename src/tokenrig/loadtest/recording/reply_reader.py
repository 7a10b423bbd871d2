"""Parses an exchange's bytes: what the reply said, when it said it, and whether it failed."""

import copy
import re
from collections.abc import Iterator
from http import HTTPStatus

import msgspec

from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.rows import Endpoint
from tokenrig.protocol.anthropic.reader import MessagesReader
from tokenrig.protocol.chunks import (
    Chunk,
    ChunkReader,
    MalformedChunk,
    ReportedTimings,
    ReportedUsage,
    error_message,
    read_chunk,
    read_embeddings,
)
from tokenrig.protocol.responses.reader import ResponseReader
from tokenrig.protocol.sse import DONE, EventDecoder, EventTooLarge

_OPENS_AS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
# A line break after a brace, then a new value with no comma, can't be inside one document.
_JSON_LINES = re.compile(rb"\}[\r\n]+(\{|data:)")
_FAILED_FINISHES = {
    "content_filter": "content_filter",
    "error": "stream_error",
    "abort": "stream_error",
}
_READERS: dict[Endpoint, type[ChunkReader]] = {
    "responses": ResponseReader,
    "messages": MessagesReader,
}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Failed(msgspec.Struct, frozen=True):
    cause: str
    # This may be the server's own text.
    detail: str


def refusal(exchange: Exchange) -> Failed | None:
    """Why the request got no readable reply, or None if it got one."""
    status, fault = exchange.status, exchange.fault
    if status is None:
        assert fault is not None
        return Failed(fault.cause, fault.detail)
    if exchange.accepted:
        packing = exchange.header("content-encoding").lower()
        if packing in ("", "identity"):
            return None
        return Failed("compressed_reply", f"The reply is compressed with {packing}.")
    if status < 300:
        return Failed("malformed_reply", "The reply is a web page.")
    if status < 400:
        detail = f"Redirected to {exchange.header('location').partition('?')[0]}"
    elif "text/html" in exchange.header("content-type"):
        detail = ""
    else:
        detail = error_message(exchange.body)
    return Failed(f"http_{status}", detail or _PHRASES.get(status, "No message."))


def reader_for(endpoint: Endpoint) -> ChunkReader:
    return _READERS.get(endpoint, ChunkReader)()


class Reply:
    """One exchange's parsed reply. A failed reply keeps the chunks that came before the failure."""

    def __init__(self, exchange: Exchange, endpoint: Endpoint = "chat") -> None:
        embeddings = endpoint == "embeddings"
        self.ended = exchange.ended
        self.streamed = exchange.accepted and not (embeddings or _is_one_document(exchange))
        # One entry in each for every chunk with text, reasoning or a tool call.
        self.times: list[int] = []
        self.chunks: list[Chunk] = []
        # The arrival times of the empty deltas, and of the event with the `finish_reason`.
        self.blanks: list[int] = []
        self.finished: int | None = None
        self.reasoning_withheld = False
        # The last name given, since a gateway may fall back after it has begun its reply.
        self.model: str | None = None
        self.usage = ReportedUsage()
        self.timings: ReportedTimings | None = None
        self.finish_reason: str | None = None
        self._exchange, self._endpoint = exchange, endpoint
        self._has_several_choices = False
        try:
            read = self._read_embeddings if embeddings else self._read
            self.failure = refusal(exchange) or read()
        except (MalformedChunk, EventTooLarge) as error:
            self.failure = Failed(str(error.code), error.message)

    def choices(self) -> list["Reply"]:
        """Splits a successful reply into one for each choice, with its share of the tokens."""
        if not self._has_several_choices:
            return [self]
        found: dict[int, Reply] = {}
        for time, data in self._events():
            if data == DONE:
                break
            chunk = read_chunk(data)
            for index, part in chunk.parts or [(0, chunk)]:
                if index not in found:
                    blank = found[index] = copy.copy(self)
                    blank.times, blank.chunks, blank.blanks, blank.finished = [], [], [], None
                    blank._has_several_choices = False
                # A running token count covers all choices together, so it is dropped.
                found[index]._add(time, msgspec.structs.replace(part, usage=None))
        # Servers report only the total, so it is divided in proportion to each choice's chunks.
        steps = sum(len(choice.times) + len(choice.blanks) for choice in found.values())
        for choice in found.values():
            share = (len(choice.times) + len(choice.blanks)) / max(1, steps)
            counts = self.usage.output_tokens, self.usage.reasoning_tokens
            output, reasoning = (count and round(count * share) for count in counts)
            choice.usage = ReportedUsage(output_tokens=output, reasoning_tokens=reasoning)
        return [found[index] for index in sorted(found)]

    def _add(self, time: int, chunk: Chunk) -> None:
        if chunk.text or chunk.reasoning or (chunk.tool_calls and call_text(chunk)):
            self.times.append(time)
            self.chunks.append(chunk)
        elif chunk.blank and self.finished is None:
            self.blanks.append(time)
        if chunk.finish_reason:
            self.finished = time

    def _read(self) -> Failed | None:
        times, reader = self.times, reader_for(self._endpoint)
        for time, data in self._events():
            if data == DONE:
                if reader.last_event:
                    # This API has its own last event. A gateway added the [DONE], which says
                    # nothing about the reply.
                    continue
                # Whatever happens to the connection after this, the reply was whole.
                self.ended = time
                return self._failure_if_empty()
            chunk = reader.read(data)
            self._add(time, chunk)
            if chunk.parts:
                self._has_several_choices = True
            self.model = chunk.model or self.model
            self.reasoning_withheld |= chunk.reasoning_withheld
            has_more = chunk.finish_reason or chunk.usage or chunk.timings
            if (has_more or chunk.error is not None) and (failure := self._note(chunk)):
                return failure
            if reader.ended:
                self.ended = time
                return self._failure_if_empty()
        if fault := self._exchange.fault:
            return Failed(fault.cause, fault.detail)
        if self.streamed and reader.last_event and self._exchange.body:
            return Failed("closed_early", f"The stream ended with no {reader.last_event}.")
        if self.streamed and times and self.finish_reason is None:
            return Failed("closed_early", "The stream ended with no finish_reason and no [DONE].")
        return self._failure_if_empty()

    def _read_embeddings(self) -> Failed | None:
        if fault := self._exchange.fault:
            return Failed(fault.cause, fault.detail)
        vectors, rest = read_embeddings(self._exchange.body)
        self.model = rest.model
        empty = None if vectors else Failed("empty_reply", "The reply held no embedding.")
        return self._note(rest) or empty

    def _events(self) -> Iterator[tuple[int, bytes]]:
        exchange = self._exchange
        if not self.streamed:
            if exchange.fault is None:
                yield exchange.ended, exchange.body
            return
        decoder, last = EventDecoder(), exchange.ended
        for time, data in exchange.reads():
            last = time if data else last
            for event in decoder.feed(data):
                if event := event.strip():
                    yield time, event
        # An unterminated last event counts only if it parses. Otherwise the stream was cut off.
        for event in map(bytes.strip, decoder.finish()):
            if _is_whole(event, self._endpoint):
                yield last, event

    def _note(self, chunk: Chunk) -> Failed | None:
        if chunk.error is not None:
            return Failed("stream_error", chunk.error)
        self.finish_reason = chunk.finish_reason or self.finish_reason
        self.timings = chunk.timings or self.timings
        if chunk.usage and chunk.usage != ReportedUsage():
            self.usage = chunk.usage
        if cause := _FAILED_FINISHES.get(chunk.finish_reason or ""):
            return Failed(cause, f"The reply's finish_reason was {chunk.finish_reason}.")
        return None

    def _failure_if_empty(self) -> Failed | None:
        if self.times or self.finish_reason:
            return None
        return Failed("empty_reply", "The reply held no text and no finish_reason.")


def call_text(chunk: Chunk) -> str:
    return "".join(call.name + call.arguments for call in chunk.tool_calls)


def _is_one_document(exchange: Exchange) -> bool:
    """Looks at the body, because servers send wrong content types for streams and whole replies."""
    return bool(_OPENS_AS_JSON.match(exchange.body)) and not _JSON_LINES.search(exchange.body)


def _is_whole(event: bytes, endpoint: Endpoint) -> bool:
    try:
        return event == DONE or reader_for(endpoint).read(event) is not None
    except MalformedChunk:
        return False
