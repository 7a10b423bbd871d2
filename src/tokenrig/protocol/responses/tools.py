"""A request's tools, which all become plain functions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import NamedTool, Tool, ToolChoice
from tokenrig.protocol.responses import tools_custom
from tokenrig.protocol.tools import read_choice
from tokenrig.protocol.translated import dispensable, hosted_tool, needed

_OWN = ("function", "custom")
# The type of the tool that finds others, and its name as a function.
SEARCH = "tool_search"


class InputFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponseTool(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Annotated[str, Meta(description="function, custom, namespace or tool_search.")]
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "tuple[ResponseTool, ...] | None" = None
    defer_loading: Annotated[bool | None, Meta(description="Every tool is shown at once.")] = None
    execution: Annotated[str | None, Meta(description="Of tool_search: client.")] = None
    # Codex always gives these to its web search, which is left out.
    external_web_access: Any = None
    search_content_types: Any = None


class ResponseToolChoice(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Annotated[str, Meta(description="function, custom or allowed_tools.")]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "tuple[ResponseToolChoice, ...] | None" = None


GivenChoice = Literal["none", "auto", "required"] | ResponseToolChoice


class Origin(NamedTuple):
    """How the caller knows a function."""

    name: str
    namespace: str | None = None
    type: str = "function"


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, given: Mapping[str, ResponseTool]) -> None:
        """The tools are given by their place in the request."""
        self._functions: dict[str, Tool] = {}
        self._hosted: dict[str, str] = {}
        self.origins: dict[str, Origin] = {}
        for place, tool in given.items():
            if tool.type == "namespace":
                needed(tool.name, f"{place}.name")
                for i, member in enumerate(needed(tool.tools, f"{place}.tools")):
                    self._add(member, f"{place}.tools[{i}]", tool)
            else:
                self._add(tool, place, None)
        self.left_out = dispensable(self._hosted, list(self._functions))
        self.kept = [tool for place, tool in given.items() if place not in self._hosted]

    def chosen(self, given: GivenChoice | None) -> tuple[tuple[Tool, ...], ToolChoice | None]:
        """A model is shown only the allowed ones."""
        tools = tuple(self._functions.values())
        if isinstance(given, ResponseToolChoice):
            if given.type != "allowed_tools":
                return tools, NamedTool(self._named(given, "tool_choice"))
            listed = enumerate(needed(given.tools, "tool_choice.tools"))
            names = {self._named(tool, f"tool_choice.tools[{i}]") for i, tool in listed}
            tools = tuple(tool for tool in tools if tool.name in names)
            given = needed(given.mode, "tool_choice.mode")
        return tools, read_choice(given, tools)

    def _named(self, given: ResponseToolChoice, param: str) -> str:
        if given.type not in _OWN:
            raise hosted_tool(f"{param}.type", given.type)
        name = full_name(needed(given.name, f"{param}.name"), given.namespace)
        if name not in self._functions:
            raise InvalidInput(f"'{param}' names a tool that 'tools' lacks.", param=param)
        return name

    def _add(self, tool: ResponseTool, place: str, namespace: ResponseTool | None) -> None:
        if (tool.type, tool.execution) == (SEARCH, "client"):
            tool = msgspec.structs.replace(tool, name=SEARCH)
        elif tool.type not in _OWN:
            self._hosted[place] = tool.type
            return
        group = namespace.name if namespace else None
        origin = Origin(needed(tool.name, f"{place}.name"), group, tool.type)
        name = full_name(origin.name, group)
        if self.origins.setdefault(name, origin) != origin:
            param = f"{place}.name"
            raise InvalidInput(f"'{param}' is another tool's name too. Rename one.", param=param)
        told = [namespace.description if namespace else None, tool.description]
        parameters = tool.parameters
        if origin.type == "custom":
            format = tool.format or InputFormat("text")
            if format.type == "grammar":
                syntax = needed(format.syntax, f"{place}.format.syntax")
                grammar = needed(format.definition, f"{place}.format.definition")
                told.append(f"The input must follow this {syntax} grammar:\n{grammar}")
            parameters = tools_custom.parameters(
                format.definition if format.syntax == "regex" else None
            )
        description = "\n\n".join(filter(None, told)) or None
        self._functions[name] = Tool(name, description, parameters, tool.strict or None)
