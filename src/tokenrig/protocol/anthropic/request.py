"""The request of `/v1/messages`, and of its `count_tokens`."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Generation, NamedTool, TokenCount, Tool, ToolCall, ToolChoice
from tokenrig.protocol import conversation_builder
from tokenrig.protocol.as_chat_request import TranslatedBody, dispensable, hosted_tool, needed
from tokenrig.protocol.body import Unsupported
from tokenrig.protocol.conversation_builder import History, Part
from tokenrig.protocol.extensions import REFUSED_IN_TRANSLATION
from tokenrig.protocol.messages import with_options
from tokenrig.protocol.options import check_limit
from tokenrig.protocol.tools import ChosenTool, read_choice

# It differs in every request, and would keep all that follows it out of the cache.
_BILLING = re.compile(r"\s*x-anthropic-billing-header:[^\n]*\s*", re.I)
_KINDS = "text, image, document, search_result, thinking, tool_use or tool_result"

# A thinking budget under each of these sizes is read as that effort. A larger one is "high".
_EFFORTS = {4096: "low", 16384: "medium"}


class BlockSource(msgspec.Struct, frozen=True):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None


class GivenBlock(msgspec.Struct, frozen=True):
    type: Annotated[str, Meta(description=_KINDS)]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | tuple[GivenBlock, ...] | None" = None
    is_error: bool | None = None
    source: str | BlockSource | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None
    signature: Any = None
    data: Any = None
    # These are accepted but never reach the model. The SDK's helpers add `parsed_output`.
    cache_control: Any = None
    citations: Any = None
    caller: Any = None
    parsed_output: Any = None


Content = str | tuple[GivenBlock, ...]


class TurnConfig(msgspec.Struct, frozen=True):
    effort: Annotated[str | None, Meta(description="The last replaces the request's.")] = None


class Turn(msgspec.Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: Content
    output_config: TurnConfig | None = None


def read_turns(system: Content, turns: Sequence[Turn]) -> History:
    past, instructions = History(), _parts(system, "system")
    if instructions and isinstance(instructions[0], str) and _BILLING.fullmatch(instructions[0]):
        del instructions[0]
    if any(instructions):
        past.say("system", instructions)
    for i, turn in enumerate(turns):
        place, blocks = f"messages[{i}].content", _blocks(turn.content)
        if turn.role == "assistant":
            _read_reply(blocks, place, past)
            continue
        said: list[Part] = []
        for j, block in enumerate(blocks):
            if block.type == "tool_result":
                _read_result(block, f"{place}[{j}]", past)
            else:
                said += _said(block, f"{place}[{j}]")
        if said or (not blocks and turn.role == "user"):
            past.say(turn.role, said)
    return past


def _read_reply(blocks: Sequence[GivenBlock], within: str, past: History) -> None:
    past.write("")
    for i, block in enumerate(blocks):
        place = f"{within}[{i}]"
        if block.type == "text":
            past.write(needed(block.text, f"{place}.text"))
        elif block.type == "thinking":
            past.think(needed(block.thinking, f"{place}.thinking"))
            past.sign(block.signature, f"{place}.signature")
        elif block.type == "redacted_thinking":
            past.sign(block.data, f"{place}.data")
        elif block.type == "tool_use":
            id, name = needed(block.id, f"{place}.id"), needed(block.name, f"{place}.name")
            arguments = json.dumps(needed(block.input, f"{place}.input"), ensure_ascii=False)
            past.call(ToolCall(id, name, arguments))
        else:
            raise _unknown(place, "An assistant's block is text, thinking or tool_use.")


def _read_result(block: GivenBlock, place: str, past: History) -> None:
    parts = _parts(block.content or (), f"{place}.content")
    marked = ["The tool failed.", *parts] if block.is_error else parts
    past.result(needed(block.tool_use_id, f"{place}.tool_use_id"), marked)


def _blocks(content: Content) -> tuple[GivenBlock, ...]:
    return (GivenBlock("text", content),) if isinstance(content, str) else content


def _parts(content: Content, place: str) -> list[Part]:
    blocks = enumerate(_blocks(content))
    return [part for i, block in blocks for part in _said(block, f"{place}[{i}]")]


def _said(block: GivenBlock, place: str) -> list[Part]:
    heading: list[Part] = [text for text in (block.title, block.context) if text]
    source = block.source
    match block.type:
        case "text":
            return [needed(block.text, f"{place}.text")]
        case "tool_reference":
            return [f"The tool {needed(block.tool_name, f'{place}.tool_name')} is available."]
        case "search_result" if isinstance(source, str):
            return [*heading, source, *_parts(block.content or (), f"{place}.content")]
        case "image" if isinstance(source, BlockSource):
            return [conversation_builder.image(source.url or _data_url(source, f"{place}.source"))]
        case "document" if isinstance(source, BlockSource):
            if source.type == "text":
                return [*heading, needed(source.data, f"{place}.source.data")]
            return [
                *heading,
                conversation_builder.file(_data_url(source, f"{place}.source"), block.title),
            ]
        case "image" | "document" | "search_result":
            param = f"{place}.source"
            raise InvalidInput(f"Invalid '{param}': it is missing or of another type.", param=param)
    raise _unknown(place, "A block here is text, image, document, search_result or tool_result.")


def _data_url(source: BlockSource, place: str) -> str:
    if source.type != "base64":
        raise unsupported(f"{place}.type", "This server stores and fetches no files. Use base64.")
    kind = needed(source.media_type, f"{place}.media_type")
    return f"data:{kind};base64,{needed(source.data, f'{place}.data')}"


def _unknown(place: str, known: str) -> InvalidInput:
    return unsupported(f"{place}.type", f"This server has no hosted tools. {known}")


class MessagesTool(msgspec.Struct, frozen=True):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: tuple[dict[str, Any], ...] | None = None
    strict: bool | None = None
    # Every tool is shown at once, every prefix is cached, and arguments always stream.
    defer_loading: Any = None
    cache_control: Any = None
    eager_input_streaming: Any = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in (None, "custom")

    def function(self, place: str) -> Tool:
        examples = (json.dumps(one, ensure_ascii=False) for one in self.input_examples or ())
        told = [self.description, *(f"Example: {example}" for example in examples)]
        return Tool(
            needed(self.name, f"{place}.name"),
            "\n".join(filter(None, told)) or None,
            needed(self.input_schema, f"{place}.input_schema"),
            self.strict or None,
        )


class MessagesToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int | None, Meta(description="Read as an effort, not a limit.")] = None
    display: Annotated[str | None, Meta(description="The thinking is always given.")] = None


class OutputFormat(msgspec.Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct, frozen=True):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(TranslatedBody, kw_only=True, frozen=True):
    unsupported: ClassVar = REFUSED_IN_TRANSLATION | {
        "container": Unsupported("This server has no hosted tools."),
        "mcp_servers": Unsupported("Connect to them from the client.", ([],)),
        "stop": Unsupported("Give them as stop_sequences.", ([],)),
        "response_format": Unsupported("Give it as output_config.format."),
        "n": Unsupported("Use /v1/chat/completions.", (1,)),
    }
    hints: ClassVar = frozenset(
        {
            "cache_control",
            "context_management",
            "inference_geo",
            "metadata",
            "service_tier",
            "speed",
        }
    )
    names: ClassVar = {
        "messages": "messages",
        "response_format": "output_config.format",
        "tools": "tools",
    }

    messages: Annotated[tuple[Turn, ...], Meta(min_length=1)]
    system: Content = ""
    max_tokens: Annotated[TokenCount, Meta(description="Cut to fit the context.")] | None = None
    stop_sequences: tuple[str, ...] = ()
    tools: tuple[MessagesTool, ...] = ()
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Annotated[OutputFormat, Meta(description="The older place.")] | None = None

    def generation(self, limits: Limits, extra: dict[str, Any]) -> Generation:
        if self.messages[-1].role == "assistant":
            raise unsupported(
                f"messages[{len(self.messages) - 1}].role",
                "A reply can't be prefilled. End with the user's turn, and use "
                "output_config.format to shape the reply.",
            )
        return self.counted(limits)

    def counted(self, limits: Limits) -> Generation:
        """Any part of a conversation can be counted."""
        check_limit("tools", len(self.tools), limits, "tools")
        self.left_out()
        listed = enumerate(self.tools)
        tools = tuple(tool.function(f"tools[{i}]") for i, tool in listed if not tool.is_hosted)
        past = read_turns(self.system, self.messages)
        prompt = with_options(past.messages(), self.chat_template_kwargs)
        single = tools and self.tool_choice and self.tool_choice.disable_parallel_tool_use
        return msgspec.structs.replace(
            self._sampled(
                (prompt,), self.max_tokens, self.stop_sequences, "stop_sequences", limits
            ),
            tools=tools,
            tool_choice=self._choice(tools),
            parallel_tool_calls=False if single else None,
            response_format=self._format(),
            reasoning_effort=self._effort(),
            extra=past.extra(),
            preferences=self.preferences,
        )

    def left_out(self) -> list[str]:
        hosted = {f"tools[{i}]": t.type or "" for i, t in enumerate(self.tools) if t.is_hosted}
        return dispensable(hosted, [tool for tool in self.tools if not tool.is_hosted])

    def _choice(self, tools: tuple[Tool, ...]) -> ToolChoice | None:
        given = self.tool_choice
        if given is None:
            return None
        if given.type != "tool":
            return read_choice("required" if given.type == "any" else given.type, tools)
        name = needed(given.name, "tool_choice.name")
        if any(tool.is_hosted and tool.name == name for tool in self.tools):
            raise hosted_tool("tool_choice.name", name)
        return read_choice(ChosenTool(function=NamedTool(name)), tools)

    def _format(self) -> dict[str, Any] | None:
        if (format := self.output_config.format or self.output_format) is None:
            return None
        return {"type": "json_schema", "json_schema": {"name": "reply", "schema": format.schema}}

    def _effort(self) -> str | None:
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        efforts = (config.effort for config in reversed(configs) if config and config.effort)
        thinking, effort = self.thinking, next(efforts, None)
        if thinking is None:
            return effort
        if thinking.type == "disabled":
            return "none"
        if effort or thinking.budget_tokens is None:
            return effort or "high"
        return next(
            (word for top, word in _EFFORTS.items() if thinking.budget_tokens < top), "high"
        )
