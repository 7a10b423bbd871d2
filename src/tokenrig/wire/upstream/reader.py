"""From the bytes of a remote's reply, streamed or whole, to events."""

import codecs
from typing import Any

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Event, Finish, Reasoning, Text, Timings, Usage
from tokenrig.core.requests import Generation
from tokenrig.wire import sse
from tokenrig.wire.chunks import (
    GivenBody,
    GivenChoice,
    GivenDelta,
    GivenUsage,
    MalformedChunk,
    decode_reply,
    read_usage,
    text_of,
)
from tokenrig.wire.secrets import Secrets
from tokenrig.wire.upstream.calls import Calls
from tokenrig.wire.upstream.failures import bad_reply, read_error
from tokenrig.wire.upstream.logprobs import GivenLogprobs, LogprobReader

# 2,048 vectors of 3,072 numbers, written out in decimals, take about half of this.
MAX_BODY_BYTES = 256 * 2**20
_BLANK = b" \t\r\n" + codecs.BOM_UTF8


class _Choice(GivenChoice):
    index: int | None = None
    logprobs: GivenLogprobs | None = None
    # vLLM puts a token's id here too.
    stop_reason: Any = None
    error: Any = None


class _Body(GivenBody):
    choices: list[_Choice] | None = None  # type: ignore[assignment]
    x_groq: GivenBody | None = None


_NO_COUNTS = GivenUsage()
_DECODER = msgspec.json.Decoder(_Body, strict=False)


class ReplyReader:
    """Its events keep their contract whatever the remote sends, and however the bytes are split.

    Every `Finish` waits for the end of the reply. Azure's asynchronous filter can still overrule
    one, and some servers send one after each tool call.
    """

    def __init__(
        self,
        request: Generation,
        secrets: Secrets,
        *,
        streamed: bool,
        event_bytes: int = sse.MAX_EVENT_BYTES,
    ) -> None:
        """`streamed`: the reply's type says that it is a stream. If not, its first byte tells."""
        self._count = request.choices
        self._top = request.top_logprobs
        self._echo = request.echo
        self._secrets = secrets
        self._event_bytes = event_bytes
        self._events = sse.EventDecoder(event_bytes) if streamed else None
        self._body = bytearray()
        self._is_whole = False
        self._seen: set[int] = set()
        self._finishes: dict[int, Finish] = {}
        self._calls: dict[int, Calls] = {}
        self._logprobs: dict[int, LogprobReader] = {}
        self._usage = GivenUsage()
        self._timings: Timings | None = None
        # Once it has ended, well or with `error`, it takes no more bytes.
        self.ended = False
        # It comes after the events that were last returned.
        self.error: TokenrigError | None = None

    def feed(self, data: bytes) -> list[Event]:
        """No bytes is the end of the body."""
        events: list[Event] = []
        try:
            if self._events is not None:
                items = self._events.feed(data) if data else self._events.finish()
            else:
                items = self._gather(data)
            for item in items:
                if item[:1] != b"{":
                    if item.strip() == sse.DONE:
                        return self._end(events)
                    if not item.strip():
                        continue
                self._read(item, events)
            if not data:
                if len(self._finishes) < self._count and not self._is_whole:
                    raise bad_reply("The remote's reply ended early.", "incomplete_reply")
                self._end(events)
        except TokenrigError as error:
            self.ended, self.error = True, error
            if isinstance(error, MalformedChunk | sse.EventTooLarge):
                self.error = bad_reply(self._secrets.quote(error.message), error.code or "")
        return events

    def _gather(self, data: bytes) -> list[bytes]:
        self._body += data
        if len(self._body) > MAX_BODY_BYTES:
            raise too_large()
        if not self._is_whole and (first := data.lstrip(_BLANK)[:1]):
            self._is_whole = first in b"{[<"
            if not self._is_whole:
                self._events = sse.EventDecoder(self._event_bytes)
                return self._events.feed(bytes(self._body))
        return [] if data else [bytes(self._body)]

    def _read(self, data: bytes, events: list[Event]) -> None:
        body = decode_reply(data, _DECODER)
        if body.error or body.object == "error":
            raise read_error(None, data, self._secrets)
        for place, choice in enumerate(body.choices or ()):
            index = place if choice.index is None else choice.index
            if index not in self._seen:
                if not 0 <= index < self._count:
                    raise bad_reply("The remote sent a choice that was not asked for.")
                self._seen.add(index)
            if choice.logprobs is not None and self._top is not None:
                if index not in self._logprobs:
                    self._logprobs[index] = LogprobReader(index, self._top, echo=self._echo)
                events += self._logprobs[index].read(choice.logprobs)
            # Some servers send both, whether or not they stream.
            if choice.message is not None and (choice.delta is None or self._is_whole):
                self._read_delta(index, choice.message, events, True)
            elif choice.delta is not None:
                self._read_delta(index, choice.delta, events, False)
            elif choice.text:
                events.append(Text(index, choice.text))
            if choice.finish_reason or choice.error:
                self._note_finish(index, choice)
        if (usage := body.usage or (body.x_groq.usage if body.x_groq else None)) is not None:
            self._usage = self._usage if usage == _NO_COUNTS else usage
        if body.timings is not None:
            self._timings = _timings(body.timings) or self._timings

    def _read_delta(self, index: int, delta: GivenDelta, events: list[Event], whole: bool) -> None:
        content, thought = delta.content, delta.reasoning_content or delta.reasoning
        if isinstance(content, list):
            thought = thought or "".join(text_of(part.thinking) or "" for part in content)
            content = text_of(content)
        if thought:
            events.append(Reasoning(index, thought))
        if content:
            events.append(Text(index, content))
        if delta.refusal:
            events.append(Text(index, delta.refusal, refusal=True))
        if delta.tool_calls:
            if index not in self._calls:
                self._calls[index] = Calls(index)
            for call in delta.tool_calls:
                self._calls[index].add(call, events, whole=whole)

    def _note_finish(self, index: int, choice: _Choice) -> None:
        if choice.error or choice.finish_reason in ("error", "abort"):
            said = choice.error or f"The remote gave up on its reply: {choice.finish_reason}."
            raise read_error(None, msgspec.json.encode({"error": said}), self._secrets)
        assert choice.finish_reason is not None
        reason, earlier = choice.finish_reason, self._finishes.get(index)
        if earlier is None or (reason != "stop" and earlier.reason != "content_filter"):
            stop = choice.stop_reason if isinstance(choice.stop_reason, str) else None
            self._finishes[index] = Finish(index, reason, stop)

    def _end(self, events: list[Event]) -> list[Event]:
        if len(self._seen) < self._count:
            remedy = " It may not support n: send a request for each." if self._seen else ""
            raise bad_reply(
                f"The remote's reply holds {len(self._seen)} choices of {self._count}.{remedy}"
            )
        scored = sum(reader.count for reader in self._logprobs.values())
        if self._echo and self._top is not None and 2 * scored <= (self._usage.prompt_tokens or 0):
            raise bad_reply("The remote ignored echo, or gave no logprobs for the prompt.")
        for calls in self._calls.values():
            calls.finish(events)
        for index in range(self._count):
            # The reply is known to be whole, so a choice with no reason was not cut off.
            usual = "tool_calls" if self._calls.get(index) else "stop"
            events.append(self._finishes.get(index) or Finish(index, usual))
        events.append(_counted(self._usage, self._timings))
        self.ended = True
        return events


def too_large() -> TokenrigError:
    return bad_reply(f"The remote's reply is over {MAX_BODY_BYTES} bytes. Ask for less at a time.")


def _counted(given: GivenUsage, timings: Timings | None) -> Usage:
    """xAI and Gemini count reasoning in the total alone. OpenAI counts it as completion."""
    counts = read_usage(given)
    assert counts is not None
    read, written, cached, reasoning = msgspec.structs.astuple(counts)
    if read is not None and written is not None:
        beyond = (given.total_tokens or 0) - read - written
        written += beyond if beyond > 0 and beyond != cached else 0
    return Usage(read, written, cached, timings, reasoning)


def _timings(given: Any) -> Timings | None:
    """Only a tokenrig server gives all three, and none is made up."""
    try:
        return msgspec.convert(given, Timings)
    except msgspec.ValidationError:
        return None
