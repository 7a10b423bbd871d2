"""Turns the bytes of a remote's reply, streamed or whole, into events, logprobs included."""

import codecs
import math
import re
from collections.abc import Iterator
from itertools import chain, repeat, zip_longest
from typing import Annotated, Any

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import (
    IMPOSSIBLE,
    UNSCORED,
    Event,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    Timings,
    TokenLogprob,
    Usage,
)
from tokenrig.core.requests import Generation
from tokenrig.protocol import sse
from tokenrig.protocol.chunks import (
    GivenBody,
    GivenChoice,
    GivenDelta,
    GivenUsage,
    MalformedChunk,
    decode_reply,
    whole_usage,
)
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream.calls import ToolCallAssembler
from tokenrig.protocol.upstream.extras import ExtrasReader, Fields
from tokenrig.protocol.upstream.failures import bad_reply, read_error

_SPELT_BYTES = re.compile(r"bytes:((?:\\x[0-9a-fA-F]{2})+)")

# 2,048 vectors of 3,072 numbers, written out in decimals, take about half of this.
MAX_BODY_BYTES = 256 * 2**20
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
# Servers' words for a reply that the model itself ended.
WHOLE_REASONS = frozenset(
    {
        "stop",
        "eos",
        "eos_token",
        "end_turn",
        "stop_sequence",
        "tool_use",
        "tool_calls",
        "function_call",
    }
)


class _Entry(msgspec.Struct):
    token: str | None = None
    logprob: float | None = None
    bytes: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[_Entry] | None" = None


class _GivenLogprobs(msgspec.Struct):
    content: list[_Entry] | None = None
    refusal: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _LogprobReader:
    """For one choice. Offsets are counted here, since a remote's may include the prompt."""

    def __init__(self, choice: int, top: int, *, echo: bool = False) -> None:
        self._echo = echo
        self.count = 0
        self._choice = choice
        self._top = top
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, given: _GivenLogprobs) -> Iterator[Logprobs]:
        for chosen, others in _tokens(given):
            # Text completions list the chosen token even when it is not among the likeliest.
            top = sorted(others, key=lambda entry: -entry.logprob)[: self._top]
            if self._echo and not self.count and chosen.logprob == IMPOSSIBLE:
                chosen = TokenLogprob(chosen.piece, UNSCORED)
            self.count += 1
            yield Logprobs(self._choice, chosen, tuple(top), self._offset)
            self._offset += len(self._characters.decode(chosen.piece))


def _tokens(given: _GivenLogprobs) -> Iterator[tuple[TokenLogprob, list[TokenLogprob]]]:
    if entries := given.content or given.refusal:
        for entry in entries:
            yield _of_entry(entry), list(map(_of_entry, entry.top_logprobs or ()))
        return
    rows = zip_longest(given.tokens or (), given.token_logprobs or (), given.top_logprobs or ())
    for token, logprob, top in rows:
        if token is not None:
            yield _of_text(token, logprob), [_of_text(*pair) for pair in (top or {}).items()]


def _of_entry(entry: _Entry) -> TokenLogprob:
    if entry.bytes is None:
        return _of_text(entry.token or "", entry.logprob)
    return TokenLogprob(bytes(entry.bytes), _finite(entry.logprob))


def _of_text(token: str, logprob: float | None) -> TokenLogprob:
    spelt = _SPELT_BYTES.fullmatch(token)
    piece = bytes.fromhex(spelt[1].replace("\\x", "")) if spelt else token.encode()
    return TokenLogprob(piece, _finite(logprob))


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else IMPOSSIBLE


class _Choice(GivenChoice):
    index: int | None = None
    logprobs: _GivenLogprobs | None = None
    # vLLM puts a token's id here too.
    stop_reason: Any = None
    error: Any = None


class _Body(GivenBody):
    choices: list[_Choice] | None = None  # type: ignore[assignment]


# Finding a remote's own fields takes a second, untyped decoding of the chunk. Most chunks hold
# only a piece of text, and these three structs prove it in the first decoding: they refuse any
# field that is not listed, and any value in a field that is typed `None`.
class _PlainDelta(GivenDelta, forbid_unknown_fields=True):
    content: str | None = None
    tool_calls: None = None


class _PlainChoice(_Choice, forbid_unknown_fields=True):
    delta: _PlainDelta | None = None
    message: None = None
    error: None = None
    # vLLM, SGLang and OpenRouter send these as null.
    token_ids: None = None
    matched_stop: None = None
    native_finish_reason: None = None


class _PlainBody(_Body, forbid_unknown_fields=True):
    choices: list[_PlainChoice] | None = None  # type: ignore[assignment]
    usage: None = None
    error: None = None
    x_groq: None = None
    id: str | None = None
    created: int | None = None
    obfuscation: str | None = None
    # Own fields that remotes repeat in every chunk. They need reading only when they change.
    system_fingerprint: str | None = None
    service_tier: str | None = None
    provider: str | None = None


_NO_COUNTS = GivenUsage()
_DECODER = msgspec.json.Decoder(_Body, strict=False)
_PLAIN_DECODER = msgspec.json.Decoder(_PlainBody)
# After this many chunks in a row that were not plain, the rest of the reply is not tried as such.
_MAX_PLAIN_MISSES = 4


class ReplyReader:
    """Reads one reply. Its events are well formed whatever the remote sends, however it is split.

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
        extras: bool = False,
    ) -> None:
        """`streamed` says that the content type is a stream's. If not, the first byte decides.

        With `extras`, the remote's own fields become events too.
        """
        self._wants_extras = extras
        self._extras = ExtrasReader(secrets, MAX_BODY_BYTES)
        self._plain_misses = 0
        # The repeated own fields of the previous chunk, if it was plain.
        self._repeated: tuple[str | None, ...] | None = None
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
        self._calls: dict[int, ToolCallAssembler] = {}
        self._logprobs: dict[int, _LogprobReader] = {}
        self._usage = GivenUsage()
        self._timings: Timings | None = None
        # Set when the reply has ended, with or without `error`. No more bytes may be fed.
        self.ended = False
        # The caller raises this after it has passed on the events that `feed` last returned.
        self.error: TokenrigError | None = None

    def feed(self, data: bytes) -> list[Event]:
        """Empty `data` marks the end of the body."""
        events: list[Event] = []
        try:
            if self._events is not None:
                items = self._events.feed(data) if data else self._events.finish()
            else:
                items = self._buffer(data)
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

    def _buffer(self, data: bytes) -> list[bytes]:
        self._body += data
        if len(self._body) > MAX_BODY_BYTES:
            raise too_large()
        if not self._is_whole and (first := data.lstrip(_BLANK)[:1]):
            self._is_whole = first in b"{[<"
            if not self._is_whole:
                self._events = sse.EventDecoder(self._event_bytes)
                return self._events.feed(bytes(self._body))
        return [] if data else [bytes(self._body)]

    def _decode_with_extras(self, data: bytes) -> tuple[_Body, bool]:
        """Also says whether the chunk may hold own fields that have not been read yet."""
        if self._plain_misses < _MAX_PLAIN_MISSES:
            try:
                body = _PLAIN_DECODER.decode(data)
            except (ValueError, RecursionError):
                self._plain_misses += 1
                self._repeated = None
            else:
                repeated = body.system_fingerprint, body.service_tier, body.provider
                changed = repeated != self._repeated
                self._plain_misses, self._repeated = 0, repeated
                return body, changed
        return decode_reply(data, _DECODER), True

    def _read(self, data: bytes, events: list[Event]) -> None:
        if self._wants_extras:
            body, has_extras = self._decode_with_extras(data)
        else:
            body, has_extras = decode_reply(data, _DECODER), False
        if error := body.error_json(data):
            raise read_error(None, error, self._secrets)
        untyped = self._extras.read(data) if has_extras else None
        for place, choice in enumerate(body.choices or ()):
            given = untyped[place] if untyped else {}
            index = place if choice.index is None else choice.index
            if index not in self._seen:
                if not 0 <= index < self._count:
                    raise bad_reply("The remote sent a choice that was not asked for.")
                self._seen.add(index)
            if choice.logprobs is not None and self._top is not None:
                if index not in self._logprobs:
                    self._logprobs[index] = _LogprobReader(index, self._top, echo=self._echo)
                events += self._logprobs[index].read(choice.logprobs)
            if given:
                self._extras.read_choice(index, given)
            # Some servers send both, whether or not they stream.
            if choice.message is not None and (choice.delta is None or self._is_whole):
                self._read_delta(index, choice.message, given.get("message"), events, True)
            elif choice.delta is not None:
                self._read_delta(index, choice.delta, given.get("delta"), events, False)
            elif choice.text:
                events.append(Text(index, choice.text))
            if choice.finish_reason or choice.error:
                self._note_finish(index, choice)
        if (body.usage or body.x_groq) and (usage := body.given_usage) is not None:
            self._usage = self._usage if usage == _NO_COUNTS else usage
        if body.timings is not None:
            self._timings = _timings(body.timings) or self._timings

    def _read_delta(
        self, index: int, delta: GivenDelta, given: Fields | None, events: list[Event], whole: bool
    ) -> None:
        of_calls = self._extras.read_message(index, given, whole=whole) if given else []
        content, thought = delta.texts()
        if thought:
            events.append(Reasoning(index, thought))
        if self._extras.has_message_fields and (content or delta.tool_calls):
            events += self._extras.signatures(index)
        if content:
            events.append(Text(index, content))
        if delta.refusal:
            events.append(Text(index, delta.refusal, refusal=True))
        if delta.tool_calls:
            if index not in self._calls:
                self._calls[index] = ToolCallAssembler(index)
            for call, own in zip(delta.tool_calls, chain(of_calls, repeat({})), strict=False):
                self._calls[index].add(call, own, events, whole=whole)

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
        for unfinished in self._calls.values():
            unfinished.finish(events)
        for index in range(self._count):
            calls = self._calls.get(index)
            events += self._extras.end(index, calls.own_fields if calls else {})
            # The reply is known to be whole, so a choice with no reason was not cut off.
            finish = self._finishes.get(index) or Finish(index, "stop")
            # Some servers say "stop" after a call, on which an agent would end its turn.
            called = calls and finish.reason.lower() in WHOLE_REASONS
            events.append(Finish(index, "tool_calls") if called else finish)
        events.append(_counted(self._usage, self._timings))
        self.ended = True
        return events


def too_large() -> TokenrigError:
    return bad_reply(f"The remote's reply is over {MAX_BODY_BYTES} bytes. Ask for less at a time.")


def _counted(given: GivenUsage, timings: Timings | None) -> Usage:
    counts = whole_usage(given)
    assert counts is not None
    read, written, cached, reasoning = msgspec.structs.astuple(counts)
    return Usage(read, written, cached, timings, reasoning)


def _timings(given: Any) -> Timings | None:
    """Only a tokenrig server reports all three timings. Partial ones are dropped."""
    try:
        return msgspec.convert(given, Timings)
    except msgspec.ValidationError:
        return None
