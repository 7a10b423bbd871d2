"""`functions` and `function_call`: how OpenAI's API spelt tools before it had that word."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Message, NamedTool, Tool, ToolCall, ToolChoice

Functions = Annotated[
    tuple[Tool, ...],
    Meta(description="The older form of tools. The reply has at most one call, as function_call."),
]
FunctionChoice = Literal["none", "auto"] | NamedTool


def read_function_choice(given: FunctionChoice | None, tools: Sequence[Tool]) -> ToolChoice | None:
    if isinstance(given, NamedTool) and all(tool.name != given.name for tool in tools):
        raise InvalidInput(
            "'function_call' names a function that 'functions' lacks.", param="function_call"
        )
    return given


def mixed(newer: str, older: str) -> InvalidInput:
    return InvalidInput(
        f"'{newer}' can't be combined with '{older}', which is of the older API. Use tools, "
        "tool_choice and tool_calls throughout.",
        param=older,
    )


class PastFunctions:
    """Gives a conversation's calls the ids that tie them to their results."""

    def __init__(self) -> None:
        self._count = 0
        self._unanswered: str | None = None

    def call(self, name: str, arguments: str) -> ToolCall:
        self._count += 1
        # The same in every turn, for the prefix cache. Mistral wants nine letters and digits.
        self._unanswered = f"call{self._count:05d}"
        return ToolCall(self._unanswered, name, arguments)

    def result(self, message: Message) -> Message:
        call, self._unanswered = self._unanswered, None
        if call is None:
            # That API took a result with no call before it, which templates and providers refuse.
            return Message("user", f"The function {message.name} returned: {message.content}")
        return msgspec.structs.replace(message, tool_call_id=call)
