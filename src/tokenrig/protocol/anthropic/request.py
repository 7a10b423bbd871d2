"""The request of `/v1/messages`, and of its `count_tokens`."""

import json
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import unsupported
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Generation, NamedTool, TokenCount, Tool, ToolChoice
from tokenrig.protocol.anthropic.request_content import Content, Turn, read_turns
from tokenrig.protocol.body import Unsupported
from tokenrig.protocol.extensions import REFUSED_IN_TRANSLATION
from tokenrig.protocol.messages import with_options
from tokenrig.protocol.options import check_limit
from tokenrig.protocol.tools import ChosenTool, read_choice
from tokenrig.protocol.translated import TranslatedBody, dispensable, hosted_tool, needed

# A budget of fewer tokens is read as this effort. Any other is high.
_EFFORTS = {4096: "low", 16384: "medium"}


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
