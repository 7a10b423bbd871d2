"""Tools and their calls, in OpenAI's chat format."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import UNSET

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.requests import NamedTool, Tool, ToolCall, ToolChoice

ONLY_FUNCTIONS = "Use tools of the type 'function'."


class FunctionTool(msgspec.Struct, frozen=True):
    type: str = "function"
    function: Tool | None = None


class AllowedTool(msgspec.Struct, frozen=True):
    type: str = "function"
    function: NamedTool | None = None


class AllowedTools(msgspec.Struct, frozen=True):
    tools: tuple[AllowedTool, ...]
    mode: Literal["auto", "required"] = "auto"


class ChosenTool(AllowedTool, frozen=True):
    """Its type is function or allowed_tools."""

    allowed_tools: AllowedTools | None = None


class CalledFunction(msgspec.Struct, frozen=True):
    name: str
    arguments: str


class FunctionCall(msgspec.Struct, frozen=True):
    id: str
    type: str = "function"
    function: CalledFunction | None = None

    @classmethod
    def of(cls, call: ToolCall) -> "FunctionCall":
        return cls(call.id, "function", CalledFunction(call.name, call.arguments))


class RepliedCall(FunctionCall, frozen=True):
    extra_content: Any = UNSET

    @classmethod
    def of(cls, call: ToolCall) -> "RepliedCall":
        function = CalledFunction(call.name, call.arguments)
        return cls(call.id, "function", function, call.extra_content or UNSET)


GivenChoice = Literal["none", "auto", "required"] | ChosenTool


def read_tools(given: Sequence[FunctionTool]) -> tuple[Tool, ...]:
    for i, tool in enumerate(given):
        _check_function(tool, f"tools[{i}]")
    return tuple(tool.function for tool in given if tool.function)


def read_calls(given: Sequence[FunctionCall], place: str) -> tuple[ToolCall, ...]:
    for i, call in enumerate(given):
        _check_function(call, f"{place}[{i}]")
    return tuple(ToolCall(c.id, c.function.name, c.function.arguments) for c in given if c.function)


def read_choice(given: GivenChoice | None, tools: Sequence[Tool]) -> ToolChoice | None:
    param = "tool_choice"
    if isinstance(given, ChosenTool):
        if given.type != "allowed_tools" or given.allowed_tools is None:
            return _named(given, tools, param)
        given = given.allowed_tools.mode
    if given == "required" and not tools:
        raise InvalidInput(f"'{param}' requires a call, and there are no 'tools'.", param=param)
    return given if tools else None


def allowed_tools(given: GivenChoice | None, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    """A model is shown only the allowed ones, which every engine can honour."""
    if not (isinstance(given, ChosenTool) and given.type == "allowed_tools"):
        return tools
    param = "tool_choice.allowed_tools"
    if given.allowed_tools is None:
        raise InvalidInput(f"Invalid '{param}': a value is required.", param=param)
    listed = enumerate(given.allowed_tools.tools)
    names = {_named(tool, tools, f"{param}.tools[{i}]").name for i, tool in listed}
    return tuple(tool for tool in tools if tool.name in names)


def _named(given: AllowedTool, tools: Sequence[Tool], param: str) -> NamedTool:
    _check_function(given, param)
    assert given.function is not None
    if all(tool.name != given.function.name for tool in tools):
        raise InvalidInput(f"'{param}' names a function that 'tools' lacks.", param=param)
    return given.function


def _check_function(item: FunctionTool | AllowedTool | FunctionCall, place: str) -> None:
    if item.type != "function":
        raise unsupported(f"{place}.type", ONLY_FUNCTIONS)
    if item.function is None:
        param = f"{place}.function"
        raise InvalidInput(f"Invalid '{param}': a value is required.", param=param)
