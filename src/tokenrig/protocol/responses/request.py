"""The request of `/v1/responses`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Generation, TokenCount, ToolCall
from tokenrig.protocol import conversation_builder
from tokenrig.protocol.as_chat_request import TranslatedBody, needed
from tokenrig.protocol.body import Unsupported
from tokenrig.protocol.conversation_builder import History, Part
from tokenrig.protocol.extensions import REFUSED_IN_TRANSLATION
from tokenrig.protocol.messages import with_options
from tokenrig.protocol.options import Count, check_limit
from tokenrig.protocol.responses.tools import (
    SEARCH,
    GivenChoice,
    RequestTools,
    ResponseTool,
    custom_arguments,
    full_name,
)

STATELESS = "This server keeps no state. Send the whole conversation as 'input'."
_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_KINDS = (
    "message, reasoning, function_call, custom_tool_call, a client's tool_search_call, "
    "their outputs, or additional_tools"
)

_LOGPROBS = "message.output_text.logprobs"
# Chat completions have these too, so a remote is sent them.
_OF_CHAT_TOO = frozenset(
    {"prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "user"}
)
_HINTS = {"client_metadata", "max_tool_calls", "prompt_cache_options", "store", "stream_options"}


class InputPart(msgspec.Struct, frozen=True):
    type: Annotated[str, Meta(description="A text, refusal, input_image or input_file.")]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    filename: str | None = None
    # These are accepted but never reach the model. The SDK's helpers add `parsed`.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


Content = str | tuple[InputPart, ...]


class InputItem(msgspec.Struct, frozen=True):
    type: Annotated[str | None, Meta(description=f"{_KINDS}. Default: message.")] = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: tuple[InputPart, ...] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    # Any type is accepted here, so that a hosted tool's item gets the error about hosted tools.
    arguments: Any = None
    input: Any = None
    output: Content | dict[str, Any] | None = None
    tools: tuple[ResponseTool, ...] | None = None
    execution: str | None = None
    encrypted_content: Any = None
    # These say nothing to a model.
    id: Any = None
    status: Any = None
    phase: Any = None
    parsed_arguments: Any = None


def read_items(items: Sequence[InputItem], past: History) -> None:
    for i, item in enumerate(items):
        place = f"input[{i}]"
        match item.type or ("item_reference" if item.id and not item.role else "message"):
            case "message":
                parts = _parts(needed(item.content, f"{place}.content"), f"{place}.content")
                role = needed(item.role, f"{place}.role")
                if role == "assistant":
                    past.write(_only_text(parts, f"{place}.content"))
                else:
                    past.say(role, parts)
            case "reasoning":
                where = f"{place}.{'content' if item.content else 'summary'}"
                past.think(_only_text(_parts(item.content or item.summary or (), where), where))
                past.sign(item.encrypted_content, f"{place}.encrypted_content")
            case "function_call":
                past.call(_call(item, _text(item.arguments, f"{place}.arguments"), place))
            case "custom_tool_call":
                arguments = custom_arguments(_text(item.input, f"{place}.input"))
                past.call(_call(item, arguments, place))
            case "function_call_output" | "custom_tool_call_output":
                param = f"{place}.output"
                output = (
                    item.output if isinstance(item.output, tuple) else _text(item.output, param)
                )
                past.result(item.call_id, _parts(output, param))
            case "tool_search_call" if item.execution == "client":
                given = needed(item.arguments, f"{place}.arguments")
                text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                past.call(ToolCall(needed(item.call_id, f"{place}.call_id"), SEARCH, text))
            case "tool_search_output" if item.execution == "client":
                past.result(item.call_id, [_found(needed(item.tools, f"{place}.tools"))])
            case "additional_tools":
                pass
            case "item_reference" | "compaction":
                raise unsupported(f"{place}.type", STATELESS)
            case _:
                remedy = f"This server has no hosted or built-in tools. An item is a {_KINDS}."
                raise unsupported(f"{place}.type", remedy)


def _call(item: InputItem, arguments: str, place: str) -> ToolCall:
    name = full_name(needed(item.name, f"{place}.name"), item.namespace)
    return ToolCall(needed(item.call_id, f"{place}.call_id"), name, arguments)


def _found(tools: Sequence[ResponseTool]) -> str:
    """The result of a tool search lists only names, since the tools join the request's own."""
    names = [
        full_name(member.name or member.type, tool.name if tool.tools else None)
        for tool in tools
        for member in tool.tools or (tool,)
    ]
    return f"These tools are available: {', '.join(names)}." if names else "No tool was found."


def _parts(content: Content, place: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_part(part, f"{place}[{i}]") for i, part in enumerate(content)]


def _part(part: InputPart, place: str) -> Part:
    if part.type in _TEXTS:
        return needed(part.text, f"{place}.text")
    if part.type == "refusal":
        return needed(part.refusal, f"{place}.refusal")
    if part.type == "input_image" and part.image_url:
        return conversation_builder.image(part.image_url, part.detail)
    if part.type == "input_file" and part.file_data:
        return conversation_builder.file(part.file_data, part.filename)
    raise unsupported(place, "Send a text, an image as image_url, or a file as file_data.")


def _only_text(parts: Sequence[Part], param: str) -> str:
    return "".join(_text(part, param) for part in parts)


def _text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"Invalid '{param}': a text is required.", param=param)
    return value


class TextFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(msgspec.Struct, frozen=True):
    effort: str | None = None
    summary: Annotated[str | None, Meta(description="The reasoning itself is given.")] = None


class ResponseRequest(TranslatedBody, kw_only=True, frozen=True):
    unsupported: ClassVar = REFUSED_IN_TRANSLATION | {
        "previous_response_id": Unsupported(STATELESS),
        "conversation": Unsupported(STATELESS),
        "prompt": Unsupported("This server stores no prompts. Send the text as 'instructions'."),
        "background": Unsupported("This server keeps no state. Stream the reply.", (False,)),
        "context_management": Unsupported("Shorten the conversation in the client.", ([],)),
        "moderation": Unsupported("This server has no moderation model."),
        "messages": Unsupported("Send them as 'input'."),
        "response_format": Unsupported("Give it as text.format."),
        "reasoning_effort": Unsupported("Give it as reasoning.effort."),
        "max_tokens": Unsupported("Give it as max_output_tokens."),
        "max_completion_tokens": Unsupported("Give it as max_output_tokens."),
        "n": Unsupported("Use /v1/chat/completions.", (1,)),
    }
    hints: ClassVar = _OF_CHAT_TOO | _HINTS
    names: ClassVar = {"messages": "input", "response_format": "text.format", "tools": "tools"}

    input: str | tuple[InputItem, ...] = ()
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    stop: Annotated[str | tuple[str, ...], Meta(description="Beyond OpenAI's.")] = ()
    tools: tuple[ResponseTool, ...] = ()
    tool_choice: GivenChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[tuple[str, ...], Meta(description=f"Only {_LOGPROBS} adds.")] = ()
    top_logprobs: Count = 0
    metadata: dict[str, str] = {}
    truncation: Annotated[
        Literal["auto", "disabled"], Meta(description="A prompt that is too long is refused.")
    ] = "disabled"

    def generation(self, limits: Limits, extra: dict[str, Any]) -> Generation:
        check_limit("top_logprobs", self.top_logprobs, limits, "top_logprobs")
        past = History()
        if self.instructions:
            past.say("system", [self.instructions])
        if isinstance(self.input, str):
            past.say("user", [self.input])
        else:
            read_items(self.input, past)
        if not (messages := past.messages()):
            raise InvalidInput("'input' is empty. Send a text or a message.", param="input")
        tools, choice = self.request_tools().chosen(self.tool_choice)
        check_limit("tools", len(tools), limits, "tools")
        prompt = with_options(messages, self.chat_template_kwargs)
        scored = self.top_logprobs or _LOGPROBS in self.include
        return msgspec.structs.replace(
            self._sampled((prompt,), self.max_output_tokens, self.stop, "stop", limits),
            top_logprobs=self.top_logprobs if scored else None,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls if tools else None,
            response_format=self._format(),
            reasoning_effort=self.reasoning.effort,
            verbosity=None if self.text.verbosity == "medium" else self.text.verbosity,
            newer_limit_name=True,
            preferences=self.preferences,
            extra={name: extra[name] for name in _OF_CHAT_TOO & extra.keys()} | past.extra(),
        )

    def left_out(self) -> list[str]:
        return self.request_tools().left_out

    def request_tools(self) -> RequestTools:
        given = {f"tools[{i}]": tool for i, tool in enumerate(self.tools)}
        for i, item in enumerate(() if isinstance(self.input, str) else self.input):
            if item.type in ("additional_tools", "tool_search_output"):
                given |= {f"input[{i}].tools[{j}]": tool for j, tool in enumerate(item.tools or ())}
        return RequestTools(given)

    def _format(self) -> dict[str, Any] | None:
        format = self.text.format
        if format is None or format.type == "text":
            return None
        if format.type == "json_object":
            return {"type": format.type}
        needed(format.name, "text.format.name")
        needed(format.schema, "text.format.schema")
        named = msgspec.to_builtins(format)
        return {"type": named.pop("type"), "json_schema": named}
