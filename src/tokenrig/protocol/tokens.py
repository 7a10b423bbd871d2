"""`/tokenize` and `/detokenize`, in the shapes that vLLM's clients use."""

from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Generation, Prompt, RawText
from tokenrig.protocol.body import Body
from tokenrig.protocol.messages import (
    UNSUPPORTED_IN_CONVERSATIONS,
    ChatMessages,
    TemplateOptions,
    conversation,
)
from tokenrig.protocol.options import ModelName, TokenId, check_limit
from tokenrig.protocol.response_format import ResponseFormat, read_format
from tokenrig.protocol.tools import (
    FunctionTool,
    GivenChoice,
    allowed_tools,
    read_choice,
    read_tools,
)

_OF_A_CHAT = ("tools", "response_format", "reasoning_effort")


class TokenizeRequest(Body, kw_only=True, frozen=True):
    unsupported: ClassVar = UNSUPPORTED_IN_CONVERSATIONS

    model: ModelName = None
    prompt: str | None = None
    messages: ChatMessages | None = None
    add_special_tokens: Annotated[bool, Meta(description="For a prompt: the start token.")] = True
    chat_template_kwargs: TemplateOptions = {}
    tools: tuple[FunctionTool, ...] = ()
    tool_choice: GivenChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None

    def generation(self, limits: Limits) -> Generation:
        """The request whose prompt is wanted."""
        prompt = self.to_prompt(limits)
        for name in _OF_A_CHAT:
            if isinstance(prompt, RawText) and getattr(self, name):
                raise InvalidInput(f"'{name}' goes with 'messages', not 'prompt'.", param=name)
        check_limit("tools", len(self.tools), limits, "tools")
        size = len(msgspec.json.encode((self.tools, self.response_format)))
        if self.tools or self.response_format:
            param = "tools" if self.tools else "response_format"
            check_limit(param, size, limits, "tokenize_length")
        tools = allowed_tools(self.tool_choice, read_tools(self.tools))
        return Generation(
            (prompt,),
            tools=tools,
            tool_choice=read_choice(self.tool_choice, tools),
            parallel_tool_calls=self.parallel_tool_calls if tools else None,
            response_format=read_format(self.response_format),
            reasoning_effort=self.reasoning_effort,
        )

    def to_prompt(self, limits: Limits) -> Prompt:
        if self.prompt is not None and self.messages is None:
            check_limit("prompt", len(self.prompt), limits, "tokenize_length")
            return RawText(self.prompt)
        if self.messages is not None and self.prompt is None:
            chat = conversation(self.messages, self.chat_template_kwargs)
            check_limit("messages", len(msgspec.msgpack.encode(chat)), limits, "tokenize_length")
            return chat
        raise InvalidInput("Send either 'prompt' or 'messages'.", param="prompt")


class Tokenized(msgspec.Struct):
    tokens: list[int]
    count: int
    max_model_len: int | None


class DetokenizeRequest(Body, kw_only=True, frozen=True):
    model: ModelName = None
    tokens: tuple[TokenId, ...]


class Detokenized(msgspec.Struct):
    prompt: str
