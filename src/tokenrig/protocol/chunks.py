"""Reads what an OpenAI-style server answers: a chunk of a stream, a whole reply, or an error.

The `Given*` structs are that JSON with every provider's variations, and they alone know where a
provider puts its text, reasoning, usage and errors. The load tester reduces them to a `Chunk`
(`read_chunk`). The gateway turns the same structs into events (`upstream/reader.py`).
"""

import json
from typing import Annotated, Any, TypeVar

import msgspec

from tokenrig.core.errors import TokenrigError

Count = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)] | None


class MalformedChunk(TokenrigError):
    default_code = "malformed_reply"


class ToolCallPart(msgspec.Struct, frozen=True):
    index: int
    id: str | None
    name: str
    arguments: str


class ReportedUsage(msgspec.Struct, frozen=True):
    """`None` is a count that the server left out."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class ReportedTimings(msgspec.Struct, frozen=True):
    queue_ms: float | None
    prefill_ms: float


class Chunk(msgspec.Struct, frozen=True, gc=False):
    """A whole reply reads as one large chunk. Several choices in one chunk are joined."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallPart, ...] = ()
    finish_reason: str | None = None
    usage: ReportedUsage | None = None
    timings: ReportedTimings | None = None
    error: str | None = None
    # The name that the server gives to the model that answers.
    model: str | None = None
    # A delta that is empty, as it is for a token with no text.
    blank: bool = False
    # The model reasoned, and what is streamed of that may be a summary or nothing.
    reasoning_withheld: bool = False
    # Each choice's index and its part of this chunk. Empty if only choice 0 is present.
    parts: "tuple[tuple[int, Chunk], ...]" = ()


def read_chunk(data: bytes, *, begun: bool = False) -> Chunk:
    """`data` is the data of one event other than `[DONE]`, or the body of a reply.

    Until the reply has `begun`, a delta that names a role only opens it, and is not blank.
    """
    body = decode_reply(data, _DECODER)
    if error := body.error_json(data):
        return Chunk(error=error_message(error))
    choices = body.choices or []
    chunk = _joined(choices, body, begun)
    if not choices or (len(choices) == 1 and not choices[0].index):
        return chunk
    parts = tuple(
        (
            choice.index if type(choice.index) is int else place,
            _joined([choice], _NO_BODY, begun=False),
        )
        for place, choice in enumerate(choices)
    )
    return msgspec.structs.replace(chunk, parts=parts)


def _joined(choices: "list[GivenChoice]", body: "GivenBody", begun: bool) -> Chunk:
    text, reasoning, finish, stepped = "", "", None, False
    calls: tuple[ToolCallPart, ...] = ()
    for choice in choices:
        finish = choice.finish_reason or finish
        delta = choice.delta or choice.message
        stepped = choice.text is not None if delta is None else begun or not delta.role
        if delta is None:
            text += choice.text or ""
            continue
        content, thought = delta.texts()
        text += content or delta.refusal or ""
        reasoning += thought or ""
        if delta.tool_calls:
            calls += tuple(read_call(place, call) for place, call in enumerate(delta.tool_calls))
    usage = whole_usage(body.given_usage) if body.usage or body.x_groq else None
    timings = None if body.timings is None else read_timings(body.timings)
    blank = stepped and not (text or reasoning or calls or finish)
    return Chunk(text, reasoning, calls, finish, usage, timings, None, name_of(body.model), blank)


def read_embeddings(data: bytes) -> tuple[int, Chunk]:
    """How many vectors a reply holds, and the rest of it. The numbers themselves are skipped."""
    body = decode_reply(data, _EMBEDDINGS_DECODER)
    if error := body.error_json(data):
        return 0, Chunk(error=error_message(error))
    vectors = sum(len(item.embedding) > len(b"null") for item in body.data or ())
    return vectors, Chunk(usage=read_usage(body.usage), model=name_of(body.model))


def error_message(body: bytes) -> str:
    """What an error's body says, whichever shape it has. It is the server's text: untrusted."""
    text = body.decode(errors="replace").strip()
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    while value and not isinstance(value, str):
        if isinstance(value, dict):
            value = next(filter(None, map(value.get, ("message", "error", "detail"))), None)
        else:
            value = value[0] if isinstance(value, list) else None
    return value.encode(errors="replace").decode() if value else text


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class GivenToolCall(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Part(msgspec.Struct):
    text: str | None = None
    # Mistral's reasoning.
    thinking: "str | list[_Part] | None" = None


class GivenDelta(msgspec.Struct, gc=False):
    role: Any = None
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[GivenToolCall] | None = None

    def texts(self) -> tuple[str | None, str | None]:
        """Its content and its reasoning, from whichever fields the provider uses for them."""
        content, reasoning = self.content, self.reasoning_content or self.reasoning
        if isinstance(content, list):
            reasoning = reasoning or "".join(_text_of(part.thinking) or "" for part in content)
            return _text_of(content), reasoning
        return content, reasoning


class GivenChoice(msgspec.Struct, gc=False):
    index: Any = None
    delta: GivenDelta | None = None
    message: GivenDelta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: Count = None
    reasoning_tokens: Count = None


class GivenUsage(msgspec.Struct):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    total_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class GivenBody(msgspec.Struct, gc=False):
    choices: list[GivenChoice] | None = None
    usage: GivenUsage | None = None
    timings: Any = None
    error: Any = None
    object: Any = None
    model: Any = None
    # Groq ends a stream with its usage here, or with why it was cut short.
    x_groq: "GivenBody | None" = None

    @property
    def given_usage(self) -> GivenUsage | None:
        return self.usage or (self.x_groq.usage if self.x_groq else None)

    def error_json(self, data: bytes) -> bytes | None:
        """The JSON of the error that it reports, if any. `data` is what it was decoded from."""
        if self.error or self.object == "error":
            return data
        if self.x_groq and self.x_groq.error:
            return msgspec.json.encode({"error": self.x_groq.error})
        return None


class _Vector(msgspec.Struct):
    embedding: msgspec.Raw


class _Embeddings(GivenBody):
    data: list[_Vector] | None = None


Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None


class _Timings(msgspec.Struct):
    queue_ms: Milliseconds = None
    prefill_ms: Milliseconds = None
    # llama-server's name for it.
    prompt_ms: Milliseconds = None


_B = TypeVar("_B", bound=msgspec.Struct)

_NO_BODY = GivenBody()
# Not strict, so that a count written as 12.0 or "12" is 12.
_DECODER = msgspec.json.Decoder(GivenBody, strict=False)
_EMBEDDINGS_DECODER = msgspec.json.Decoder(_Embeddings, strict=False)


def decode_reply(
    data: bytes, decoder: msgspec.json.Decoder[_B], format: str = "OpenAI's format"
) -> _B:
    try:
        try:
            return decoder.decode(data)
        except ValueError:
            # Servers do send -Infinity, half a surrogate pair, and a character cut in two.
            value = json.loads(data.decode("utf-8-sig", errors="replace"), parse_constant=str)
            mended = json.dumps(value, ensure_ascii=False).encode(errors="replace")
            return decoder.decode(mended)
    except (ValueError, RecursionError) as error:
        raise MalformedChunk(f"The reply is not in {format}: {error}.") from None


def _text_of(content: str | list[_Part] | None) -> str | None:
    return "".join(part.text or "" for part in content) if isinstance(content, list) else content


def read_call(place: int, call: GivenToolCall) -> ToolCallPart:
    function = call.function or _Function()
    given = function.arguments
    arguments = msgspec.json.encode(given).decode() if isinstance(given, dict) else given or ""
    index = place if call.index is None else call.index
    return ToolCallPart(index, call.id, function.name or "", arguments)


def read_usage(usage: GivenUsage | None) -> ReportedUsage | None:
    if usage is None:
        return None
    counts = (
        usage.prompt_tokens,
        usage.completion_tokens,
        (usage.prompt_tokens_details or _Details()).cached_tokens,
        (usage.completion_tokens_details or _Details()).reasoning_tokens,
    )
    return ReportedUsage(*(None if count is None or count < 0 else count for count in counts))


def whole_usage(usage: GivenUsage | None) -> ReportedUsage | None:
    """With all reasoning counted as output, as OpenAI counts it."""
    counts = read_usage(usage)
    return with_total(counts, usage.total_tokens) if usage and counts else None


def with_total(counts: ReportedUsage, total: int | None) -> ReportedUsage:
    """Adds to the output the tokens that only the total includes.

    xAI and Gemini report reasoning in that way. Other servers add cached tokens to the total, and
    those are not output.
    """
    if counts.input_tokens is None or counts.output_tokens is None:
        return counts
    beyond = (total or 0) - counts.input_tokens - counts.output_tokens
    is_cache = beyond == counts.cached_tokens and beyond != counts.reasoning_tokens
    if beyond <= 0 or is_cache:
        return counts
    return msgspec.structs.replace(
        counts,
        output_tokens=counts.output_tokens + beyond,
        reasoning_tokens=counts.reasoning_tokens or beyond,
    )


def name_of(model: Any) -> str | None:
    """None for an empty name, which Azure sends in its first chunk."""
    return model if model and isinstance(model, str) else None


def read_timings(timings: Any) -> ReportedTimings | None:
    """Gives None for a `timings` field of another shape, which some servers send."""
    try:
        given = msgspec.convert(timings or {}, _Timings)
    except msgspec.ValidationError:
        return None
    prefill_ms = given.prompt_ms if given.prefill_ms is None else given.prefill_ms
    return None if prefill_ms is None else ReportedTimings(given.queue_ms, prefill_ms)


NOTHING = Chunk()
BLANK = Chunk(blank=True)
WITHHELD = Chunk(reasoning_withheld=True)
# A tokenrig server's reply has this header if a fallback made it.
FALLBACK_HEADER = "x-tokenrig-fallback"


class ChunkReader:
    """For one reply, of chat or text completions. The other APIs' readers derive from it."""

    # The event without which a stream is not whole, in an API that has no `[DONE]`.
    last_event: str | None = None
    ended = False
    _begun = False

    def read(self, data: bytes) -> Chunk:
        """`data` is the data of one event other than `[DONE]`, or the body of a reply."""
        chunk = read_chunk(data, begun=self._begun)
        self._begun = self._begun or bool(chunk.text or chunk.reasoning or chunk.tool_calls)
        return chunk


class Typed(msgspec.Struct):
    """An event or a whole reply, of an API whose events name their type."""

    type: str = ""
    object: Any = None
    error: Any = None
    timings: Any = None
    model: Any = None

    @property
    def is_error(self) -> bool:
        return bool(self.error) or self.type == "error" or self.object == "error"


def counted(count: int | None) -> int | None:
    return None if count is None or count < 0 else count
