"""The reply of `/v1/messages`, and the events that build it."""

import secrets
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Finish, Logprobs, Timings, Usage
from tokenrig.protocol import sse
from tokenrig.protocol.blocks import Block, BlockEncoder, is_object
from tokenrig.protocol.errors import detail_of
from tokenrig.protocol.replies import with_fields

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal"]
# Only a remote signs its thinking, but some clients don't send back any that has no signature.
_SIGNATURE = "unsigned"


class MessagesErrorDetail(msgspec.Struct):
    type: str
    message: str


class MessagesError(msgspec.Struct, tag="error"):
    error: MessagesErrorDetail
    request_id: str | None = None

    @classmethod
    def of(cls, error: TokenrigError, request_id: str | None = None) -> "MessagesError":
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        message = detail_of(error).message
        if error.code == "context_length_exceeded" and not message.startswith("prompt is too long"):
            # This shape has no code, so clients look for Anthropic's words.
            message = f"prompt is too long. {message}"
        return cls(MessagesErrorDetail(_TYPES.get(error.status, usual), message), request_id)


class TextBlock(msgspec.Struct, tag="text"):
    text: str = ""


class ThinkingBlock(msgspec.Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(msgspec.Struct, tag="redacted_thinking"):
    data: Annotated[str, Meta(description="A remote's signatures, to be sent back.")]


class ToolUseBlock(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Annotated[Any, Meta(description="An object.")] = {}


ReplyBlock = TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock


class MessagesUsage(msgspec.Struct):
    input_tokens: Annotated[int, Meta(description="Without those read from the cache.")] = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None

    @classmethod
    def of(cls, usage: Usage) -> "MessagesUsage":
        cached = usage.cached_tokens
        computed = max(0, (usage.input_tokens or 0) - (cached or 0))
        return cls(computed, usage.output_tokens or 0, None if cached is None else 0, cached)


class MessagesReply(msgspec.Struct, tag="message"):
    id: str
    model: str
    content: list[ReplyBlock]
    usage: MessagesUsage
    role: Literal["assistant"] = "assistant"
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    timings: Timings | UnsetType = UNSET


class TokenCounted(msgspec.Struct):
    input_tokens: int


class MessagesEvent(msgspec.Struct):
    """Which fields it has depends on its type, as at Anthropic."""

    type: str
    message: MessagesReply | UnsetType = UNSET
    index: int | UnsetType = UNSET
    content_block: ReplyBlock | UnsetType = UNSET
    delta: dict[str, Any] | UnsetType = UNSET
    usage: MessagesUsage | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET


class MessagesEncoder(BlockEncoder):
    keepalive = sse.encode_named("ping", b'{"type":"ping"}')
    # Clients take a reply's last block for its answer.
    signs_after_text = False
    _reply: MessagesReply
    _refused = False

    def gathered(self) -> bytes:
        theirs = self._remotes_fields() | {"usage": self._extras.usage}
        return msgspec.json.encode(with_fields(self._reply, theirs))

    def _begin(self) -> None:
        # How much of the prompt is found in the cache is only known later.
        usage = MessagesUsage(self.input_tokens or 0)
        self._reply = MessagesReply(f"msg_{secrets.token_hex(12)}", self.model, [], usage)
        self._emit("message_start", message=self._reply)

    def _open(self, block: Block) -> None:
        content = self._reply.content
        if block.call is not None:
            content.append(ToolUseBlock(block.call.id, block.call.name))
        elif block.signature and not block.pieces:
            content.append(RedactedThinkingBlock(block.signature))
        else:
            content.append(ThinkingBlock() if block.kind == "reasoning" else TextBlock())
        self._refused |= block.kind == "refusal"
        self._of_block("start", content_block=content[-1])

    def _extend(self, block: Block, text: str, logprobs: list[Logprobs]) -> None:
        if block.kind == "call":
            self._of_block("delta", delta={"type": "input_json_delta", "partial_json": text})
        else:
            field = "thinking" if block.kind == "reasoning" else "text"
            self._of_block("delta", delta={"type": f"{field}_delta", field: text})

    def _close(self, block: Block, *, cut: bool) -> None:
        last, text = self._reply.content[-1], block.text
        if isinstance(last, ToolUseBlock):
            last.input = msgspec.Raw(text) if is_object(text) else {"INVALID_JSON": text}
        elif isinstance(last, ThinkingBlock):
            last.thinking, last.signature = text, block.signature or _SIGNATURE
            self._of_block("delta", delta={"type": "signature_delta", "signature": last.signature})
        elif isinstance(last, TextBlock):
            last.text = text
        self._of_block("stop")

    def _end(self, finish: Finish, usage: Usage) -> None:
        reply = self._reply
        reply.usage, reply.timings = MessagesUsage.of(usage), usage.timings or UNSET
        reply.stop_reason = self._stop_reason(finish)
        reply.stop_sequence = finish.stop_reason if reply.stop_reason == "stop_sequence" else None
        delta = {"stop_reason": reply.stop_reason, "stop_sequence": reply.stop_sequence}
        theirs = self._remotes_fields().items()
        delta |= {name: value for name, value in theirs if name not in reply.__struct_fields__}
        counts = with_fields(reply.usage, self._extras.usage)
        self._emit("message_delta", delta=delta, usage=counts, timings=reply.timings)
        self._emit("message_stop")

    def _stop_reason(self, finish: Finish) -> StopReason:
        if finish.reason == "length":
            return "max_tokens"
        if self._refused or finish.reason == "content_filter":
            return "refusal"
        if self._calls:
            return "tool_use"
        return "end_turn" if finish.stop_reason is None else "stop_sequence"

    def _fail(self, error: TokenrigError) -> None:
        self._send("error", MessagesError.of(error))

    def _of_block(self, step: str, **fields: Any) -> None:
        self._emit(f"content_block_{step}", index=len(self._reply.content) - 1, **fields)

    def _emit(self, name: str, **fields: Any) -> None:
        self._send(name, MessagesEvent(name, **fields))
