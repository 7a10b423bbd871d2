"""The tools of a Responses request. Custom and namespaced tools all become plain functions."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import NamedTool, Tool, ToolChoice
from tokenrig.protocol.as_chat_request import dispensable, hosted_tool, needed
from tokenrig.protocol.tools import read_choice

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# An opening that is longer is found at the end, which spares a search for each piece.
_LONGEST_OPENING = 64
_HEX = "[0-9a-fA-F]"
_PIECE = re.compile(
    rf'[^"\\]+|"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\.?', re.S
)
_SURROGATE_PAIR = 12

_OWN = ("function", "custom")
# The type of the tool that finds others, and its name as a function.
SEARCH = "tool_search"


def custom_parameters(pattern: str | None) -> dict[str, Any]:
    text = {"type": "string"} | ({} if pattern is None else {"pattern": f"^(?:{pattern})$"})
    return {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputReader:
    """Extracts a custom tool's input from its JSON arguments as they stream, however they split."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._size = 0
        self._inside = self._closed = False

    def feed(self, arguments: str, *, last: bool = False) -> str:
        if self._closed:
            return ""
        self._unread.append(arguments)
        early, self._size = self._size < _LONGEST_OPENING, self._size + len(arguments)
        if not (self._inside or early or last):
            return ""
        text = "".join(self._unread)
        if not self._inside:
            if (opening := _OPENING.match(text)) is None:
                return _meant(text) if last else ""
            self._inside, text = True, text[opening.end() :]
        return self._string(text, last)

    def _string(self, text: str, last: bool) -> str:
        read = []
        self._unread = []
        for found in _PIECE.finditer(text):
            piece, at = found[0], found.start()
            if piece == '"':
                self._closed = True
                break
            may_grow = piece[:2] in ("\\", "\\u") and len(text) - at < _SURROGATE_PAIR
            if may_grow and not last:
                self._unread = [text[at:]]
                break
            read.append(_unescaped(piece) if piece[0] == "\\" else piece)
        return "".join(read)


def _unescaped(escape: str) -> str:
    try:
        return _whole_characters(json.loads(f'"{escape}"'))
    except ValueError:
        return escape


def _meant(arguments: str) -> str:
    """The input, for a model that gave the argument another name or place, or wrote no object."""
    try:
        given = json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return arguments
    if isinstance(given, dict) and len(given) <= 1:
        given = next(iter(given.values()), "")
    elif isinstance(given, dict):
        given = given.get("input")
    return _whole_characters(given) if isinstance(given, str) else arguments


def _whole_characters(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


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
    """The name and kind by which the caller knows a tool that became a function."""

    name: str
    namespace: str | None = None
    type: str = "function"


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class RequestTools:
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
            parameters = custom_parameters(format.definition if format.syntax == "regex" else None)
        description = "\n\n".join(filter(None, told)) or None
        self._functions[name] = Tool(name, description, parameters, tool.strict or None)
