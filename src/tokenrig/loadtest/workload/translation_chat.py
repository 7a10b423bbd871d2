"""The pieces of a chat request, checked as they are taken out. A dataset may hold anything."""

from collections.abc import Iterator
from typing import Any

from tokenrig.loadtest.datasets.findings import Flaw, shown

Fields = dict[str, Any]

_OF_CHAT_ONLY = (
    *("functions", "function_call", "logprobs", "logit_bias", "continue_final_message"),
    *("add_generation_prompt", "suffix", "dimensions", "encoding_format", "n"),
)


def no_place(what: str) -> Flaw:
    return Flaw(
        f"the row has {what}, which this endpoint has no place for. "
        "Remove it, or use --endpoint chat."
    )


def portable(fields: Fields, *also_refused: str) -> Fields:
    """A copy. Fields that are not known here go as they are, for the server to judge."""
    kept = {name: value for name, value in fields.items() if (name, value) != ("n", 1)}
    for name in (*_OF_CHAT_ONLY, *also_refused):
        if name in kept:
            raise no_place(repr(name))
    return kept


def role_of(message: Fields) -> str:
    for name, value in message.items():
        # A tool's name only repeats that of its call.
        known = name in ("role", "content", "tool_calls", "tool_call_id")
        if value and not (known or (name, message["role"]) == ("name", "tool")):
            raise no_place(f"a message with {shown(name)}")
    if message["role"] == "function":
        raise no_place("a message from a 'function'")
    return str(message["role"])


def parts(content: Any) -> Iterator[str | Fields]:
    """Each text, and each image as an object with a `url`."""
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
    """The id, name and arguments of each."""
    for call in _listed(message.get("tool_calls") or []):
        match call:
            case {"id": str(key), "function": {"name": str(name), "arguments": str(arguments)}}:
                yield key, name, arguments
            case _:
                raise Flaw(
                    f"a tool call is {shown(call)}. Give it an id, and a function with a name "
                    "and its arguments as text."
                )


def answered_call(message: Fields) -> str:
    if not isinstance(key := message.get("tool_call_id"), str):
        raise Flaw("a tool's message has no 'tool_call_id'. Give it that of its call.")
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
    """Adds to the object of that name."""
    there = fields.get(name)
    fields[name] = (there if isinstance(there, dict) else {}) | more


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
