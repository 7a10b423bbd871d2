"""A request's system prompt and turns, read as a conversation."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.requests import ToolCall
from tokenrig.protocol import history
from tokenrig.protocol.history import History, Part
from tokenrig.protocol.translated import needed

# It differs in every request, and would keep all that follows it out of the cache.
_BILLING = re.compile(r"\s*x-anthropic-billing-header:[^\n]*\s*", re.I)
_KINDS = "text, image, document, search_result, thinking, tool_use or tool_result"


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
    # These say nothing to a model. The SDK's helpers add `parsed_output`.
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
            return [history.image(source.url or _data_url(source, f"{place}.source"))]
        case "document" if isinstance(source, BlockSource):
            if source.type == "text":
                return [*heading, needed(source.data, f"{place}.source.data")]
            return [*heading, history.file(_data_url(source, f"{place}.source"), block.title)]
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
