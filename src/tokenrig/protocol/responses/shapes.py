"""What `/v1/responses` answers with."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tokenrig.core.events import Timings, Usage
from tokenrig.protocol.chat import ChatTokenLogprob
from tokenrig.protocol.errors import ErrorDetail
from tokenrig.protocol.responses.request import ReasoningOptions, TextOptions
from tokenrig.protocol.responses.tools import GivenChoice, ResponseTool

Status = Literal["in_progress", "completed", "incomplete"]


class UrlCitation(msgspec.Struct, tag="url_citation"):
    url: str
    start_index: int
    end_index: int
    title: str = ""


class OutputText(msgspec.Struct, tag="output_text"):
    text: str
    logprobs: list[ChatTokenLogprob]
    annotations: list[UrlCitation] = []


class OutputRefusal(msgspec.Struct, tag="refusal"):
    refusal: str


class ReasoningText(msgspec.Struct, tag="reasoning_text"):
    text: str


OutputPart = OutputText | OutputRefusal | ReasoningText


class _Item(msgspec.Struct, kw_only=True):
    id: str
    status: Status = "in_progress"


class MessageItem(_Item, tag="message"):
    content: list[OutputPart]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(_Item, tag="reasoning"):
    content: list[OutputPart]
    summary: tuple[()] = ()
    encrypted_content: (
        Annotated[str, Meta(description="A remote's signatures, to be sent back.")] | UnsetType
    ) = UNSET


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET


class FunctionCallItem(_Call, tag="function_call"):
    arguments: str = ""


class CustomCallItem(_Call, tag="custom_tool_call"):
    input: str = ""


class SearchCallItem(_Item, tag="tool_search_call"):
    call_id: str
    arguments: Annotated[Any, Meta(description="An object, or else the text as written.")] = {}
    execution: Literal["client"] = "client"


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | SearchCallItem


class InputTokensDetails(msgspec.Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(msgspec.Struct):
    reasoning_tokens: int


class ResponseUsage(msgspec.Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: OutputTokensDetails

    @classmethod
    def of(cls, usage: Usage) -> "ResponseUsage | None":
        read, written = usage.input_tokens, usage.output_tokens
        if read is None or written is None:
            return None
        cached = InputTokensDetails(usage.cached_tokens or 0)
        reasoned = OutputTokensDetails(usage.reasoning_tokens or 0)
        return cls(read, written, read + written, cached, reasoned)


class IncompleteDetails(msgspec.Struct):
    reason: Literal["max_output_tokens", "content_filter"]


class ResponseError(msgspec.Struct):
    code: Literal[
        "server_error", "rate_limit_exceeded", "invalid_prompt", "context_length_exceeded"
    ]
    message: str


class ResponseObject(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Status | Literal["failed"] = "in_progress"
    model: str
    output: list[OutputItem]
    usage: ResponseUsage | None = None
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    instructions: str | None
    metadata: dict[str, str]
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_logprobs: int
    tools: list[ResponseTool]
    tool_choice: GivenChoice
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions
    previous_response_id: None = None
    store: bool = False
    background: bool = False
    truncation: Literal["disabled"] = "disabled"
    timings: Timings | UnsetType = UNSET


class ResponseEvent(msgspec.Struct):
    """Which fields it has depends on its type, as at OpenAI."""

    type: str
    sequence_number: int
    response: ResponseObject | UnsetType = UNSET
    output_index: int | UnsetType = UNSET
    item: OutputItem | UnsetType = UNSET
    item_id: str | UnsetType = UNSET
    content_index: int | UnsetType = UNSET
    part: OutputPart | UnsetType = UNSET
    delta: str | UnsetType = UNSET
    logprobs: list[ChatTokenLogprob] | UnsetType = UNSET
    text: str | UnsetType = UNSET
    refusal: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET
    code: str | UnsetType | None = UNSET
    message: str | UnsetType = UNSET
    param: str | UnsetType | None = UNSET
    error: Annotated[ErrorDetail, Meta(description="SDKs raise on this.")] | UnsetType = UNSET
