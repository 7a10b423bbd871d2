"""What one reply may hold. Its parser and its grammar are both built from this."""

import re
from dataclasses import dataclass

from tokenrig.chat_format.tool_formats.syntax import LONGEST_NAME, NAME_CHARACTER, Format, Thought
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Generation, NamedTool, Tool

_NAME = re.compile(f"{NAME_CHARACTER}{{1,{LONGEST_NAME}}}")


@dataclass(frozen=True)
class Expected:
    format: Format
    # Whether calls are read at all. If not, their markup is text.
    calls: bool = True
    # The tools that may be called. With none, any name is accepted.
    tools: tuple[Tool, ...] = ()
    # Whether only the first call counts.
    single: bool = False
    # The reasoning that the prompt has opened.
    opened: Thought | None = None
    # Whether a grammar makes the text JSON, in whose strings a marker is only data.
    json: bool = False
    # Whether a grammar holds calls to their schemas.
    constrained: bool = False


def expect(format: Format, request: Generation, prompt: str, *, unasked: bool = False) -> Expected:
    """`prompt` need only be the prompt's end. With `unasked`, calls are read even without tools."""
    tools, end = callable_tools(request), prompt[-256:].rstrip()
    unasked = unasked and not request.tools and not request.constrains_content
    return Expected(
        format,
        calls=bool(tools) or unasked,
        tools=tools,
        single=request.parallel_tool_calls is False,
        opened=next((thought for thought in format.thoughts if end.endswith(thought.open)), None),
    )


def callable_tools(request: Generation) -> tuple[Tool, ...]:
    """Refuses a name that the parser would not find in a reply."""
    seen = set()
    for i, tool in enumerate(request.tools):
        param = f"tools[{i}].function.name"
        if not _NAME.fullmatch(tool.name):
            raise InvalidInput(
                f"Invalid '{param}': a name has 1 to {LONGEST_NAME} letters, digits and "
                "characters of _-./ and nothing else. Rename the tool.",
                param=param,
            )
        if tool.name in seen:
            raise InvalidInput(f"Two tools are named {tool.name}. Rename one.", param=param)
        seen.add(tool.name)
    if isinstance(choice := request.tool_choice, NamedTool):
        return tuple(tool for tool in request.tools if tool.name == choice.name)
    return () if choice == "none" else request.tools
