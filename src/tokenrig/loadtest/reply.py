"""Reads the bytes of an exchange: what the reply said and when, or why it is a failure."""

import re
from collections.abc import Iterator
from http.client import responses

import msgspec

from tokenrig.loadtest.exchange import Exchange
from tokenrig.wire.chunks import Chunk, MalformedChunk, ReportedUsage, error_message, read_chunk
from tokenrig.wire.sse import DONE, EventDecoder, EventTooLarge

_OPENS_AS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
# A line break after a brace, then a new value with no comma, can't be inside one document.
_JSON_LINES = re.compile(rb"\}[\r\n]+(\{|data:)")
_FAILED_FINISHES = {
    "content_filter": "content_filter",
    "error": "stream_error",
    "abort": "stream_error",
}


class Failed(msgspec.Struct, frozen=True):
    cause: str
    # May be the server's own words, and may hold a key.
    detail: str


def read_reply(exchange: Exchange) -> "Reply | Failed":
    if failure := refusal(exchange):
        return failure
    reply = Reply(exchange)
    try:
        return reply.read() or reply
    except (MalformedChunk, EventTooLarge) as error:
        return Failed(str(error.code), error.message)


def refusal(exchange: Exchange) -> Failed | None:
    """Why the request got no reply to read, if it didn't."""
    status, fault = exchange.status, exchange.fault
    if status is None:
        assert fault is not None
        return Failed(fault.cause, fault.detail)
    if exchange.accepted:
        return None
    if status < 300:
        return Failed("malformed_reply", "The reply is a web page.")
    if status < 400:
        detail = f"Redirected to {exchange.header('location').partition('?')[0]}"
    elif "text/html" in exchange.header("content-type"):
        detail = ""
    else:
        detail = error_message(exchange.body)
    return Failed(f"http_{status}", detail or responses.get(status, "No message."))


class Reply:
    def __init__(self, exchange: Exchange) -> None:
        self.started, self.ended = exchange.started, exchange.ended
        self.streamed = not _is_one_document(exchange)
        # One entry in each for every chunk with text, reasoning or a tool call.
        self.times: list[int] = []
        self.pieces: list[str] = []
        self.first_answer: int | None = None
        self.first_usage: ReportedUsage | None = None
        self.usage = ReportedUsage()
        self.reasoned = False
        self._exchange = exchange
        self._finished = False

    def read(self) -> Failed | None:
        for time, data in self._events():
            if data == DONE:
                # Whatever happens to the connection after this, the reply was whole.
                self.ended = time
                return self._failure_if_empty()
            chunk = read_chunk(data)
            if chunk.error is not None:
                return Failed("stream_error", chunk.error)
            if cause := _FAILED_FINISHES.get(chunk.finish_reason or ""):
                return Failed(cause, f"The reply's finish_reason was {chunk.finish_reason}.")
            self._add(time, chunk)
        if fault := self._exchange.fault:
            return Failed(fault.cause, fault.detail)
        if self.streamed and self.times and not self._finished:
            return Failed("closed_early", "The stream ended with no finish_reason and no [DONE].")
        return self._failure_if_empty()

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
        # What is left over counts only if it is whole: otherwise the stream was cut.
        for event in map(bytes.strip, decoder.finish()):
            if _is_whole(event):
                yield last, event

    def _add(self, time: int, chunk: Chunk) -> None:
        self._finished |= chunk.finish_reason is not None
        if chunk.usage and chunk.usage != ReportedUsage():
            self.usage = chunk.usage
        answer = chunk.text
        for call in chunk.tool_calls:
            answer += call.name + call.arguments
        if not (answer or chunk.reasoning):
            return
        if not self.times:
            self.first_usage = chunk.usage
        if answer and self.first_answer is None:
            self.first_answer = time
        self.reasoned |= bool(chunk.reasoning)
        self.times.append(time)
        self.pieces.append(chunk.reasoning + answer)

    def _failure_if_empty(self) -> Failed | None:
        if self.times or self._finished:
            return None
        return Failed("empty_reply", "The reply held no text and no finish_reason.")


def _is_one_document(exchange: Exchange) -> bool:
    """Goes by the body, because servers mislabel both streams and whole replies."""
    return bool(_OPENS_AS_JSON.match(exchange.body)) and not _JSON_LINES.search(exchange.body)


def _is_whole(event: bytes) -> bool:
    try:
        return event == DONE or read_chunk(event) is not None
    except MalformedChunk:
        return False
