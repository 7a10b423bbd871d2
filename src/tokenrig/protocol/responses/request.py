"""The request of `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Generation, TokenCount
from tokenrig.protocol.body import Unsupported
from tokenrig.protocol.extensions import REFUSED_IN_TRANSLATION
from tokenrig.protocol.history import History
from tokenrig.protocol.messages import with_options
from tokenrig.protocol.options import Count, check_limit
from tokenrig.protocol.responses.request_items import STATELESS, InputItem, read_items
from tokenrig.protocol.responses.tools import GivenChoice, ResponseTool, Toolbox
from tokenrig.protocol.translated import TranslatedBody, needed

_LOGPROBS = "message.output_text.logprobs"
# Chat completions have these too, so a remote is sent them.
_OF_CHAT_TOO = frozenset(
    {"prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "user"}
)
_HINTS = {"client_metadata", "max_tool_calls", "prompt_cache_options", "store", "stream_options"}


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
        tools, choice = self.toolbox().chosen(self.tool_choice)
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
        return self.toolbox().left_out

    def toolbox(self) -> Toolbox:
        given = {f"tools[{i}]": tool for i, tool in enumerate(self.tools)}
        for i, item in enumerate(() if isinstance(self.input, str) else self.input):
            if item.type in ("additional_tools", "tool_search_output"):
                given |= {f"input[{i}].tools[{j}]": tool for j, tool in enumerate(item.tools or ())}
        return Toolbox(given)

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
