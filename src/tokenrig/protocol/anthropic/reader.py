"""Reads what a server answers at `/v1/messages`."""

from typing import Any

import msgspec
from msgspec.structs import replace

from tokenrig.protocol.chunks import (
    BLANK,
    NOTHING,
    WITHHELD,
    Chunk,
    ChunkReader,
    Count,
    ReportedUsage,
    ToolCallPart,
    Typed,
    counted,
    decode_reply,
    error_message,
    name_of,
    read_timings,
)

_FINISHES = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}


class _Block(msgspec.Struct):
    """A content block, or the delta of a block or of the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Details(msgspec.Struct):
    thinking_tokens: Count = None


class _Usage(msgspec.Struct):
    input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    cache_read_input_tokens: Count = None
    output_tokens: Count = None
    output_tokens_details: _Details | None = None


class _Message(Typed):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Event(_Message):
    message: _Message | str | None = None
    index: int | None = None
    content_block: _Block | None = None
    delta: _Block | None = None


_DECODER = msgspec.json.Decoder(_Event, strict=False)


class MessagesReader(ChunkReader):
    last_event = "message_stop"

    def __init__(self) -> None:
        # Prompt tokens that were computed, written to the cache and read from it. The prompt's size
        # is their sum.
        self._inputs: list[int | None] = [None, None, None]
        self._usage = ReportedUsage()

    def read(self, data: bytes) -> Chunk:
        event = decode_reply(data, _DECODER, "the format of Messages")
        kind, delta, index = event.type, event.delta, event.index or 0
        if kind == "content_block_delta" and delta:
            if delta.partial_json:
                return Chunk(tool_calls=(ToolCallPart(index, None, "", delta.partial_json),))
            if delta.type == "signature_delta":
                # Claude signs its whole thinking, and streams a summary of it or none.
                return WITHHELD
            if "" in (delta.text, delta.thinking) and not (delta.text or delta.thinking):
                return BLANK
            return Chunk(delta.text or "", delta.thinking or "")
        if event.is_error:
            return Chunk(error=error_message(data))
        if kind == "content_block_start" and event.content_block:
            redacted = event.content_block.type == "redacted_thinking"
            return WITHHELD if redacted else _content([event.content_block], index)
        if kind == "message_start" and isinstance(event.message, _Message):
            # Its count of output is a placeholder, which a stream that is cut must not keep.
            usage = replace(event.message.usage or _Usage(), output_tokens=None)
            return Chunk(usage=self._count(usage), model=name_of(event.message.model))
        if kind == "message_delta":
            return self._ending(NOTHING, event, delta.stop_reason if delta else None)
        if kind == "message_stop":
            self.ended = True
        elif event.content is not None:
            return self._ending(_content(event.content, 0), event, event.stop_reason)
        return NOTHING

    def _ending(self, content: Chunk, message: _Message, reason: str | None) -> Chunk:
        return replace(
            content,
            finish_reason=_FINISHES.get(reason or "", reason),
            usage=self._count(message.usage or _Usage()),
            timings=read_timings(message.timings),
            model=name_of(message.model),
        )

    def _count(self, usage: _Usage) -> ReportedUsage:
        """Counts are running totals, and a server may give the prompt's at either end."""
        given = usage.input_tokens, usage.cache_creation_input_tokens, usage.cache_read_input_tokens
        inputs = list(map(counted, given))
        if any(inputs):
            pairs = zip(inputs, self._inputs, strict=True)
            self._inputs = [old if new is None else new for new, old in pairs]
        output = counted(usage.output_tokens)
        thinking = counted((usage.output_tokens_details or _Details()).thinking_tokens)
        self._usage = ReportedUsage(
            sum(filter(None, self._inputs)) or None,
            self._usage.output_tokens if output is None else output,
            self._inputs[2],
            self._usage.reasoning_tokens if thinking is None else thinking,
        )
        return self._usage


def _content(blocks: list[_Block], first: int) -> Chunk:
    calls = (
        ToolCallPart(index, block.id, block.name or "", _arguments(block.input))
        for index, block in enumerate(blocks, first)
        if block.type.endswith("tool_use")
    )
    return Chunk(
        "".join(block.text or "" for block in blocks),
        "".join(block.thinking or "" for block in blocks),
        tuple(calls),
    )


def _arguments(given: Any) -> str:
    """A streamed call opens with an empty object, which its deltas replace."""
    return msgspec.json.encode(given).decode() if given else ""
