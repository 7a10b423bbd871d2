"""A chat as a request to `/v1/messages`."""

import re
from typing import Any

import msgspec

from tokenrig.loadtest.datasets.findings import Flaw, shown
from tokenrig.loadtest.workload import translation_chat
from tokenrig.loadtest.workload.translation_chat import Fields

_INLINE = re.compile(r"data:([^;,]+)[^,]*;base64,")
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}


def as_message(messages: list[Fields], given: Fields) -> Fields:
    fields = translation_chat.portable(given, "top_logprobs", "prompt_cache_key")
    if "tools" in fields:
        fields["tools"] = list(map(_tool, translation_chat.functions(fields["tools"])))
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
            translation_chat.inside(
                fields, "output_config", format={"type": "json_schema", "schema": schema}
            )
        case _:
            raise translation_chat.no_place("a 'response_format' without a schema")
    if (effort := fields.pop("reasoning_effort", None)) == "none":
        fields["thinking"] = {"type": "disabled"}
    elif effort:
        translation_chat.inside(fields, "output_config", effort=effort)
    return _conversation(messages) | fields


def _conversation(messages: list[Fields]) -> Fields:
    system: list[Fields] = []
    turns: list[Fields] = []
    for message in messages:
        role, content = translation_chat.role_of(message), message.get("content")
        blocks = [_block(part) for part in translation_chat.parts(content) if part]
        if role in ("system", "developer"):
            if turns:
                raise translation_chat.no_place(f"a {role} message after the conversation's start")
            if any(block["type"] != "text" for block in blocks):
                raise translation_chat.no_place(f"an image in a {role} message")
            system += blocks
            continue
        if role == "tool":
            key, role = translation_chat.answered_call(message), "user"
            blocks = [{"type": "tool_result", "tool_use_id": key, "content": blocks}]
        blocks += [
            {"type": "tool_use", "id": key, "name": name, "input": _input(arguments)}
            for key, name, arguments in translation_chat.calls(message)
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
        raise Flaw(f"a call's arguments are {shown(arguments)}. Make them a JSON object.") from None


def _tool(function: Fields) -> Fields:
    schema = function.pop("parameters", None) or {"type": "object"}
    return function | {"input_schema": schema}


def _choice(choice: Any) -> Fields:
    if isinstance(choice, str) and choice in _CHOICES:
        return {"type": _CHOICES[choice]}
    return {"type": "tool", "name": translation_chat.chosen_function(choice)}
