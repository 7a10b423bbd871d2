"""A chat as a request to `/v1/responses`."""

from collections.abc import Iterator
from typing import Any

from tokenrig.loadtest.datasets.findings import shown
from tokenrig.loadtest.workload import translation_chat
from tokenrig.loadtest.workload.translation_chat import Fields


def as_response(messages: list[Fields], given: Fields) -> Fields:
    fields = translation_chat.portable(given)
    if "tools" in fields:
        # Unlike a chat's, these are strict unless they say otherwise.
        usual = {"type": "function", "strict": False, "parameters": None}
        fields["tools"] = [
            usual | function for function in translation_chat.functions(fields["tools"])
        ]
    if not isinstance(choice := fields.get("tool_choice", ""), str):
        fields["tool_choice"] = {
            "type": "function",
            "name": translation_chat.chosen_function(choice),
        }
    if "response_format" in fields:
        translation_chat.inside(fields, "text", format=_format(fields.pop("response_format")))
    if "verbosity" in fields:
        translation_chat.inside(fields, "text", verbosity=fields.pop("verbosity"))
    if "reasoning_effort" in fields:
        translation_chat.inside(fields, "reasoning", effort=fields.pop("reasoning_effort"))
    items = [item for message in messages for item in _items(message)]
    # Otherwise OpenAI keeps every reply of the test.
    return {"input": items, **fields, "store": False}


def _format(given: Any) -> Fields:
    match given:
        case {"type": "json_schema", "json_schema": dict(named)}:
            return {"type": "json_schema", **named}
        case {"type": "text" | "json_object" as kind}:
            return {"type": kind}
    raise translation_chat.no_place(f"the 'response_format' {shown(given)}")


def _items(message: Fields) -> Iterator[Fields]:
    role, content = translation_chat.role_of(message), message.get("content") or ""
    if not isinstance(content, str):
        parts = list(translation_chat.parts(content))
        if role != "assistant":
            content = list(map(_part, parts))
        elif all(isinstance(part, str) for part in parts):
            content = "".join(map(str, parts))
        else:
            raise translation_chat.no_place("an image from the assistant")
    if role == "tool":
        key = translation_chat.answered_call(message)
        yield {"type": "function_call_output", "call_id": key, "output": content}
    elif content or role != "assistant":
        yield {"role": role, "content": content}
    for key, name, arguments in translation_chat.calls(message):
        yield {"type": "function_call", "call_id": key, "name": name, "arguments": arguments}


def _part(part: str | Fields) -> Fields:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": part["url"], "detail": part.get("detail", "auto")}
