"""A request's input items, read as a conversation."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.requests import ToolCall
from tokenrig.protocol import history
from tokenrig.protocol.history import History, Part
from tokenrig.protocol.responses import tools_custom
from tokenrig.protocol.responses.tools import SEARCH, ResponseTool, full_name
from tokenrig.protocol.translated import needed

STATELESS = "This server keeps no state. Send the whole conversation as 'input'."
_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_KINDS = (
    "message, reasoning, function_call, custom_tool_call, a client's tool_search_call, "
    "their outputs, or additional_tools"
)


class InputPart(msgspec.Struct, frozen=True):
    type: Annotated[str, Meta(description="A text, refusal, input_image or input_file.")]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    filename: str | None = None
    # These say nothing to a model. The SDK's helpers add `parsed`.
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
    # Of any type here, so that a hosted tool's item is refused as that.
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
                arguments = tools_custom.arguments_of(_text(item.input, f"{place}.input"))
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
    """Only their names, since they join the request's tools."""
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
        return history.image(part.image_url, part.detail)
    if part.type == "input_file" and part.file_data:
        return history.file(part.file_data, part.filename)
    raise unsupported(place, "Send a text, an image as image_url, or a file as file_data.")


def _only_text(parts: Sequence[Part], param: str) -> str:
    return "".join(_text(part, param) for part in parts)


def _text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"Invalid '{param}': a text is required.", param=param)
    return value
