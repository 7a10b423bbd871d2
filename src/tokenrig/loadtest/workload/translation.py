"""Rewrites a chat request for `/v1/messages` or `/v1/responses`."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from tokenrig.loadtest.datasets.findings import DatasetError, shown
from tokenrig.loadtest.rows import Endpoint

Fields = dict[str, Any]

_OF_CHAT_ONLY = (
    *("functions", "function_call", "logprobs", "logit_bias", "continue_final_message"),
    *("add_generation_prompt", "suffix", "dimensions", "encoding_format", "n"),
)

_INLINE = re.compile(r"data:([^;,]+)[^,]*;base64,")
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}


def no_place(what: str) -> DatasetError:
    return DatasetError(
        f"the row has {what}, which this endpoint has no place for. "
        "Remove it, or use --endpoint chat."
    )


def portable(fields: Fields, *also_refused: str) -> Fields:
    """Copies the fields, refusing chat-only ones. Unknown ones are left to the server."""
    kept = {name: value for name, value in fields.items() if (name, value) != ("n", 1)}
    for name in (*_OF_CHAT_ONLY, *also_refused):
        if name in kept:
            raise no_place(repr(name))
    return kept


def role_of(message: Fields) -> str:
    for name, value in message.items():
        # A tool result's `name` only repeats that of its call, so it can be dropped.
        known = name in ("role", "content", "tool_calls", "tool_call_id")
        if value and not (known or (name, message["role"]) == ("name", "tool")):
            raise no_place(f"a message with {shown(name)}")
    if message["role"] == "function":
        raise no_place("a message from a 'function'")
    return str(message["role"])


def content_parts(content: Any) -> Iterator[str | Fields]:
    """Yields each text as a string, and each image as an object with a `url`."""
    for part in content if isinstance(content, list) else [content] if content else []:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                yield text
            case {"type": "image_url", "image_url": str(url)}:
                yield {"url": url}
            case {"type": "image_url", "image_url": {"url": str()} as image}:
                yield dict(image)
            case {"type": kind}:
                raise no_place(f"a part of type {shown(kind)}")
            case _:
                raise no_place(f"the part {shown(part)}")


def calls(message: Fields) -> Iterator[tuple[str, str, str]]:
    """Yields the id, name and arguments of each tool call."""
    for call in _listed(message.get("tool_calls") or []):
        match call:
            case {"id": str(key), "function": {"name": str(name), "arguments": str(arguments)}}:
                yield key, name, arguments
            case _:
                raise DatasetError(
                    f"a tool call is {shown(call)}. Give it an id, and a function with a name "
                    "and its arguments as text."
                )


def answered_call(message: Fields) -> str:
    if not isinstance(key := message.get("tool_call_id"), str):
        raise DatasetError("a tool's message has no 'tool_call_id'. Give it that of its call.")
    return key


def functions(tools: Any) -> Iterator[Fields]:
    for tool in _listed(tools):
        match tool:
            case {"function": {"name": str()} as function}:
                yield dict(function)
            case _:
                raise no_place(f"a tool that is not a named 'function', {shown(tool)}")


def chosen_function(choice: Any) -> str:
    match choice:
        case {"function": {"name": str(name)}}:
            return name
    raise no_place(f"the 'tool_choice' {shown(choice)}")


def inside(fields: Fields, name: str, **more: Any) -> None:
    """Adds `more` to the object `fields[name]`, creating that if necessary."""
    there = fields.get(name)
    fields[name] = (there if isinstance(there, dict) else {}) | more


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_message(messages: list[Fields], given: Fields) -> Fields:
    fields = portable(given, "top_logprobs", "prompt_cache_key")
    if "tools" in fields:
        fields["tools"] = list(map(_tool, functions(fields["tools"])))
    if "tool_choice" in fields:
        fields["tool_choice"] = _choice(fields["tool_choice"])
    if fields.pop("parallel_tool_calls", None) is False and "tools" in fields:
        choice = fields.setdefault("tool_choice", {"type": "auto"})
        if choice["type"] != "none":
            choice["disable_parallel_tool_use"] = True
    if stop := fields.pop("stop", None):
        fields["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    match fields.pop("response_format", None):
        case None | {"type": "text"}:
            pass
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            inside(fields, "output_config", format={"type": "json_schema", "schema": schema})
        case _:
            raise no_place("a 'response_format' without a schema")
    if (effort := fields.pop("reasoning_effort", None)) == "none":
        fields["thinking"] = {"type": "disabled"}
    elif effort:
        inside(fields, "output_config", effort=effort)
    return _conversation(messages) | fields


def _conversation(messages: list[Fields]) -> Fields:
    system: list[Fields] = []
    turns: list[Fields] = []
    for message in messages:
        role, content = role_of(message), message.get("content")
        blocks = [_block(part) for part in content_parts(content) if part]
        if role in ("system", "developer"):
            if turns:
                raise no_place(f"a {role} message after the conversation's start")
            if any(block["type"] != "text" for block in blocks):
                raise no_place(f"an image in a {role} message")
            system += blocks
            continue
        if role == "tool":
            key, role = answered_call(message), "user"
            blocks = [{"type": "tool_result", "tool_use_id": key, "content": blocks}]
        blocks += [
            {"type": "tool_use", "id": key, "name": name, "input": _input(arguments)}
            for key, name, arguments in calls(message)
        ]
        # The results of calls made together belong in one turn, and no turn may be empty.
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return {"system": system, "messages": turns} if system else {"messages": turns}


def _block(part: str | Fields) -> Fields:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = part["url"]
    if inline := _INLINE.match(url):
        source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
        return {"type": "image", "source": source}
    return {"type": "image", "source": {"type": "url", "url": url}}


def _input(arguments: str) -> Fields:
    try:
        return msgspec.json.decode(arguments or "{}", type=Fields)
    except (ValueError, RecursionError):
        raise DatasetError(
            f"a call's arguments are {shown(arguments)}. Make them a JSON object."
        ) from None


def _tool(function: Fields) -> Fields:
    schema = function.pop("parameters", None) or {"type": "object"}
    return function | {"input_schema": schema}


def _choice(choice: Any) -> Fields:
    if isinstance(choice, str) and choice in _CHOICES:
        return {"type": _CHOICES[choice]}
    return {"type": "tool", "name": chosen_function(choice)}


def as_response(messages: list[Fields], given: Fields) -> Fields:
    fields = portable(given)
    if "tools" in fields:
        # Unlike in chat completions, tools here are strict by default.
        usual = {"type": "function", "strict": False, "parameters": None}
        fields["tools"] = [usual | function for function in functions(fields["tools"])]
    if not isinstance(choice := fields.get("tool_choice", ""), str):
        fields["tool_choice"] = {
            "type": "function",
            "name": chosen_function(choice),
        }
    if "response_format" in fields:
        inside(fields, "text", format=_format(fields.pop("response_format")))
    if "verbosity" in fields:
        inside(fields, "text", verbosity=fields.pop("verbosity"))
    if "reasoning_effort" in fields:
        inside(fields, "reasoning", effort=fields.pop("reasoning_effort"))
    items = [item for message in messages for item in _items(message)]
    # Without `store: false`, OpenAI would keep every reply of the test.
    return {"input": items, **fields, "store": False}


def _format(given: Any) -> Fields:
    match given:
        case {"type": "json_schema", "json_schema": dict(named)}:
            return {"type": "json_schema", **named}
        case {"type": "text" | "json_object" as kind}:
            return {"type": kind}
    raise no_place(f"the 'response_format' {shown(given)}")


def _items(message: Fields) -> Iterator[Fields]:
    role, content = role_of(message), message.get("content") or ""
    if not isinstance(content, str):
        parts = list(content_parts(content))
        if role != "assistant":
            content = list(map(_part, parts))
        elif all(isinstance(part, str) for part in parts):
            content = "".join(map(str, parts))
        else:
            raise no_place("an image from the assistant")
    if role == "tool":
        key = answered_call(message)
        yield {"type": "function_call_output", "call_id": key, "output": content}
    elif content or role != "assistant":
        yield {"role": role, "content": content}
    for key, name, arguments in calls(message):
        yield {"type": "function_call", "call_id": key, "name": name, "arguments": arguments}


def _part(part: str | Fields) -> Fields:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": part["url"], "detail": part.get("detail", "auto")}


# Each function takes messages and a row's fields, and raises `DatasetError` for what it can't
# translate.
TRANSLATIONS: dict[Endpoint, Callable[[list[Fields], Fields], Fields]] = {
    "responses": as_response,
    "messages": as_message,
}
