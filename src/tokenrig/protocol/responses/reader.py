"""Reads what a server answers at `/v1/responses`."""

from typing import Any

import msgspec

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
    with_total,
)

_TEXT = ("response.output_text.delta", "response.refusal.delta")
_REASONING = ("response.reasoning_text.delta", "response.reasoning.delta")
_SUMMARY = "response.reasoning_summary_text.delta"
_ARGUMENTS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_LAST = ("response.completed", "response.incomplete", "response.failed")
_CALLS = ("function_call", "custom_tool_call")
_CUT_SHORT = {"max_output_tokens": "length", "max_tokens": "length"}


class _Part(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct):
    type: str = ""
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    # The arguments of a hosted tool may be an object.
    arguments: Any = None
    input: Any = None


class _Details(msgspec.Struct):
    cached_tokens: Count = None
    reasoning_tokens: Count = None


class _Usage(msgspec.Struct):
    input_tokens: Count = None
    output_tokens: Count = None
    total_tokens: Count = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(Typed):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None


class _Event(_Response):
    response: _Response | None = None
    delta: Any = None
    item: _Item | None = None
    output_index: int | None = None


_DECODER = msgspec.json.Decoder(_Event, strict=False)


class ResponseReader(ChunkReader):
    """Only deltas and the start of a call are content: all other events repeat them."""

    last_event = "response.completed"
    _called = _reasoned = False

    def read(self, data: bytes) -> Chunk:
        event = decode_reply(data, _DECODER, "the format of Responses")
        kind, delta = event.type, event.delta
        if isinstance(delta, str):
            if kind in _TEXT:
                return Chunk(delta) if delta else BLANK
            if kind in _REASONING:
                self._reasoned = True
                return Chunk(reasoning=delta) if delta else BLANK
            if kind == _SUMMARY:
                return Chunk(reasoning=delta, reasoning_withheld=True)
            if kind in _ARGUMENTS:
                return Chunk(tool_calls=(ToolCallPart(event.output_index or 0, None, "", delta),))
        if event.is_error:
            return Chunk(error=error_message(data))
        if kind == "response.output_item.added" and event.item and event.item.type in _CALLS:
            return Chunk(tool_calls=(self._call(event.output_index or 0, event.item),))
        if kind == "response.output_item.done" and event.item and event.item.type == "reasoning":
            return NOTHING if self._reasoned else WITHHELD
        if kind == "response.created" and event.response:
            return Chunk(model=name_of(event.response.model))
        if kind in _LAST:
            self.ended = True
            return self._ending(event.response or _Response(), kind.removeprefix("response."))
        return NOTHING if kind.startswith("response.") else self._whole(event)

    def _call(self, index: int, item: _Item) -> ToolCallPart:
        self._called = True
        given = item.arguments or item.input or ""
        arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
        return ToolCallPart(index, item.call_id, item.name or "", arguments)

    def _whole(self, response: _Response) -> Chunk:
        if response.output is None and response.status is None:
            return NOTHING
        items = response.output or []
        calls = tuple(self._call(i, item) for i, item in enumerate(items) if item.type in _CALLS)
        return msgspec.structs.replace(
            self._ending(response, response.status or "completed"),
            text=_joined(items, "message"),
            reasoning=_joined(items, "reasoning"),
            tool_calls=calls,
        )

    def _ending(self, response: _Response, status: str) -> Chunk:
        # Some servers end every stream with response.completed, whatever its status.
        if response.status in ("incomplete", "failed", "cancelled"):
            status = response.status
        if response.error:
            return Chunk(error=error_message(msgspec.json.encode(response.error)))
        if status == "incomplete":
            reason = (response.incomplete_details or _Incomplete()).reason or status
            finish = _CUT_SHORT.get(reason, reason)
        elif status == "completed":
            finish = "tool_calls" if self._called else "stop"
        else:
            return Chunk(error=f"The response's status is {status}.")
        timings = read_timings(response.timings)
        usage, model = _usage(response.usage), name_of(response.model)
        return Chunk(finish_reason=finish, usage=usage, timings=timings, model=model)


def _joined(items: list[_Item], kind: str) -> str:
    parts = (p for item in items if item.type == kind for p in item.content or item.summary or ())
    return "".join(part.text or part.refusal or "" for part in parts)


def _usage(usage: _Usage | None) -> ReportedUsage | None:
    if usage is None:
        return None
    cached = (usage.input_tokens_details or _Details()).cached_tokens
    reasoning = (usage.output_tokens_details or _Details()).reasoning_tokens
    counts = usage.input_tokens, usage.output_tokens, cached, reasoning
    return with_total(ReportedUsage(*map(counted, counts)), usage.total_tokens)
