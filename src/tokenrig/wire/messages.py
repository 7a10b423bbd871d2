"""A conversation as OpenAI's clients write it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Conversation, Message
from tokenrig.wire.body import Unsupported, unsupported

NO_TOOLS = "Local models can't call tools; send the request without them."
_OPEN_REPLY = "Set add_generation_prompt in chat_template_kwargs, or use /v1/completions."
# Options that would change how a conversation becomes a prompt.
UNSUPPORTED_IN_CONVERSATIONS = {
    "tools": Unsupported(NO_TOOLS, ([],)),
    "add_generation_prompt": Unsupported(_OPEN_REPLY, (True,)),
    "continue_final_message": Unsupported(_OPEN_REPLY, (False,)),
    "chat_template": Unsupported("Set chat_template in the model's configuration."),
}
TemplateOptions = Annotated[dict[str, Any], Meta(description="Variables for the chat template.")]


class ContentPart(msgspec.Struct, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class ChatMessage(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | tuple[ContentPart, ...] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[Any, ...] | None = None
    function_call: Any = None


ChatMessages = Annotated[tuple[ChatMessage, ...], Meta(min_length=1)]


def conversation(messages: Sequence[ChatMessage], options: dict[str, Any]) -> Conversation:
    param = "chat_template_kwargs"
    if "messages" in options:
        raise InvalidInput(f"'{param}' can't hold 'messages'. Take that key out.", param=param)
    try:
        msgspec.msgpack.encode(options)
    except OverflowError:
        raise InvalidInput(f"'{param}' holds a number beyond 64 bits.", param=param) from None
    plain = (_message(message, f"messages[{i}]") for i, message in enumerate(messages))
    return Conversation(tuple(plain), options)


def _message(message: ChatMessage, place: str) -> Message:
    role, content = message.role, message.content
    if role == "tool" or role == "function":
        raise unsupported(f"{place}.role", NO_TOOLS)
    if message.tool_calls or message.function_call:
        raise unsupported(f"{place}.tool_calls", NO_TOOLS)
    if isinstance(content, tuple):
        content = "".join(_text(part, f"{place}.content[{i}]") for i, part in enumerate(content))
    elif content is None and role != "assistant":
        param = f"{place}.content"
        raise InvalidInput(f"Invalid '{param}': a value is required.", param=param)
    text = content or message.refusal or ""
    return Message(role, text, message.name, message.reasoning_content)


def _text(part: ContentPart, place: str) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported(place, f"This model reads only text parts, not '{part.type[:40]}'.")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        param = f"{place}.{part.type}"
        raise InvalidInput(f"Invalid '{param}': a value is required.", param=param)
    return text
