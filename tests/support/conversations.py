"""A conversation of tool calls through each API and its own SDK, with each turn's token counts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import anthropic
import openai

TURNS = 10
_SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Brest", "Cork"]}},
    "required": ["port"],
    "additionalProperties": False,
}
_QUESTION = {"role": "user", "content": "When is high tide in Brest?"}
_FORCED = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}


class Turn(NamedTuple):
    read: int
    cached: int


def by_chat(url: str, model: str, system: str) -> Iterator[Turn]:
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create
    past: list[Any] = [{"role": "system", "content": system}, _QUESTION]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": _SCHEMA}}]
    while True:
        reply = create(model=model, messages=past, tools=tools, **_FORCED)
        said, usage = reply.choices[0].message, reply.usage
        yield Turn(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)
        past += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "6:12"}]


def by_responses(url: str, model: str, system: str) -> Iterator[Turn]:
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses.create
    past: list[Any] = [_QUESTION]
    tools = [{"type": "function", "name": "tide", "parameters": _SCHEMA}]
    while True:
        reply = create(model=model, instructions=system, input=past, tools=tools, **_FORCED)
        (call,), usage = reply.output, reply.usage
        yield Turn(usage.input_tokens, usage.input_tokens_details.cached_tokens)
        past += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "6:12"}]


def by_messages(url: str, model: str, system: str) -> Iterator[Turn]:
    create = anthropic.Anthropic(base_url=url, api_key="none").messages.create
    past: list[Any] = [_QUESTION]
    options = {
        "tools": [{"name": "tide", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "extra_body": {"temperature": 0},
    }
    while True:
        texts = (f"x-anthropic-billing-header: cch={len(past)};", system)
        blocks = [{"type": "text", "text": text} for text in texts]
        reply = create(model=model, system=blocks, messages=past, max_tokens=200, **options)
        cached = reply.usage.cache_read_input_tokens
        yield Turn(reply.usage.input_tokens + cached, cached)
        result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "6:12"}
        past += [reply.to_param(), {"role": "user", "content": [result]}]


APIS = {"chat": by_chat, "responses": by_responses, "messages": by_messages}
