"""A conversation as OpenAI's clients write it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Conversation, Message, NamedTool, Tool, ToolCall, ToolChoice
from tokenrig.core.validation import check_numbers
from tokenrig.protocol.body import Unsupported
from tokenrig.protocol.tools import FunctionCall, read_calls

Functions = Annotated[
    tuple[Tool, ...],
    Meta(description="The older form of tools. The reply has at most one call, as function_call."),
]
FunctionChoice = Literal["none", "auto"] | NamedTool

_OPEN_REPLY = "Set add_generation_prompt in chat_template_kwargs, or use /v1/completions."
# Options that would change how a conversation becomes a prompt.
UNSUPPORTED_IN_CONVERSATIONS = {
    "add_generation_prompt": Unsupported(_OPEN_REPLY, (True,)),
    "continue_final_message": Unsupported(_OPEN_REPLY, (False,)),
    "chat_template": Unsupported("Set chat_template in the model's configuration."),
}
TemplateOptions = Annotated[dict[str, Any], Meta(description="Variables for the chat template.")]
ContentPart = Annotated[
    dict[str, Any], Meta(description="Its type is text, refusal, image_url, input_audio or file.")
]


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
        # The id is the same in every turn, for the prefix cache. Mistral needs nine letters and
        # digits.
        self._unanswered = f"call{self._count:05d}"
        return ToolCall(self._unanswered, name, arguments)

    def result(self, message: Message) -> Message:
        call, self._unanswered = self._unanswered, None
        if call is None:
            # That API took a result with no call before it, which templates and providers refuse.
            return Message("user", f"The function {message.name} returned: {message.content}")
        return msgspec.structs.replace(message, tool_call_id=call)


class PastCall(msgspec.Struct, frozen=True):
    """Some clients send an empty one with every message."""

    name: str = ""
    arguments: str = ""


class ChatMessage(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | tuple[ContentPart, ...] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Annotated[Any, Meta(description="A text is the same as reasoning_content.")] = None
    tool_calls: tuple[FunctionCall, ...] | None = None
    tool_call_id: str | None = None
    function_call: PastCall | None = None


ChatMessages = Annotated[tuple[ChatMessage, ...], Meta(min_length=1)]


def conversation(messages: Sequence[ChatMessage], options: dict[str, Any]) -> Conversation:
    past = PastFunctions()
    plain = (_message(message, f"messages[{i}]", past) for i, message in enumerate(messages))
    return with_options(tuple(plain), options)


def with_options(messages: tuple[Message, ...], options: dict[str, Any]) -> Conversation:
    param = "chat_template_kwargs"
    if "messages" in options:
        raise InvalidInput(f"'{param}' can't hold 'messages'. Take that key out.", param=param)
    check_numbers(options, param)
    return Conversation(messages, options)


def _message(message: ChatMessage, place: str, past: PastFunctions) -> Message:
    role, content = message.role, message.content
    parts = content if isinstance(content, tuple) else ()
    if isinstance(content, tuple):
        check_numbers(parts, f"{place}.content")
        content = "".join(_text(part, f"{place}.content[{i}]") for i, part in enumerate(parts))
    elif content is None and role not in ("assistant", "function"):
        raise _required(f"{place}.content")
    calls = read_calls(message.tool_calls or (), f"{place}.tool_calls")
    if (function := message.function_call) and (function.name or function.arguments):
        if calls:
            raise mixed(f"{place}.tool_calls", f"{place}.function_call")
        if not function.name:
            raise _required(f"{place}.function_call.name")
        calls = (past.call(function.name, function.arguments),)
    if role == "function" and not message.name:
        raise _required(f"{place}.name")
    reasoning = message.reasoning_content
    if reasoning is None and isinstance(message.reasoning, str):
        reasoning = message.reasoning
    read = Message(
        "tool" if role == "function" else role,
        content or message.refusal or "",
        message.name,
        reasoning,
        calls,
        message.tool_call_id,
        parts,
    )
    return past.result(read) if role == "function" else read


def passed_on(messages: Sequence[ChatMessage], unknown: dict[int, Any]) -> dict[int, Any]:
    """The messages' unknown fields, as a remote is to get them. A value of None removes a field."""
    fields = {i: dict(given) for i, given in unknown.items()}
    for i, message in enumerate(messages):
        if message.reasoning is not None:
            # Providers know one name or the other, and the client knows which.
            names = {"reasoning": message.reasoning, "reasoning_content": message.reasoning_content}
            fields[i] = fields.get(i, {}) | names
        if (function := message.function_call) is not None:
            inner = fields.get(i, {}).pop("function_call", None)
            if inner and function.name:
                fields[i]["tool_calls"] = {0: {"function": inner}}
    return fields


def _text(part: ContentPart, place: str) -> str:
    if not isinstance(kind := part.get("type"), str):
        raise _required(f"{place}.type")
    if kind not in ("text", "refusal"):
        return ""
    if not isinstance(text := part.get(kind), str):
        raise _required(f"{place}.{kind}")
    return text


def _required(param: str) -> InvalidInput:
    return InvalidInput(f"Invalid '{param}': a text is required.", param=param)
