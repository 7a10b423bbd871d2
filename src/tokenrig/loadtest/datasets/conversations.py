"""Turns a list of messages into one request, or into a turn for each user message."""

from typing import Any

from tokenrig.loadtest.datasets.columns import Layout
from tokenrig.loadtest.datasets.findings import DatasetError, DatasetWarnings, listed, shown

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("observation", "function_response", "ipython"), "tool"),
}
_INSTRUCTIONS = ("system", "developer")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key.strip().lower() for key in value}
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def with_named_conversation(record: dict[str, Any], chosen: tuple[str, ...]) -> dict[str, Any]:
    """Renames `data` to `conversation` if it holds one.

    UltraChat's rows have an `id`, and under `data` a list of texts in which the user and the
    assistant alternate.
    """
    said = record.get("data")
    if chosen or not (isinstance(said, list) and said) or Layout.of(tuple(record)).prompts:
        return record
    if "id" in record and all(isinstance(text, str) for text in said):
        roles = ("user", "assistant")
        said = [{"role": roles[number % 2], "content": text} for number, text in enumerate(said)]
    elif not is_message(said[0]):
        return record
    return {key: value for key, value in record.items() if key != "data"} | {"conversation": said}


def as_messages(items: list[Any]) -> list[Message]:
    return [_message(item, number) for number, item in enumerate(items, 1)]


def _message(item: Any, number: int) -> Message:
    if not isinstance(item, dict):
        raise DatasetError(
            f"message {number} is {shown(item)}. Make it an object with a role and content, "
            "or list what the user says under 'turns'."
        )
    if "role" not in item or "content" not in item:
        item = {key.strip().lower(): value for key, value in item.items()}
        if "from" in item and "value" in item:
            item = {"role": item["from"], "content": item["value"]}
    speaker, content = item.get("role"), item.get("content")
    role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if "role" not in item or ("content" not in item and role != "assistant"):
        raise DatasetError(
            f"message {number} has the keys {listed(item)}. "
            "Give it role and content, or from and value."
        )
    if role is None:
        raise DatasetError(
            f"message {number} is from {shown(speaker)}. Use system, user, assistant or tool."
        )
    if not isinstance(content, str | list | None):
        raise DatasetError(
            f"message {number} holds {shown(content)}. Make it text or a list of parts."
        )
    return item if role == speaker else {**item, "role": role}


def as_one_turn(
    messages: list[Message], notes: DatasetWarnings, *, prefill: bool
) -> list[list[Message]]:
    """Makes one request, leaving out final assistant messages as reference answers.

    With `prefill` they are kept, because they are the start of the reply.
    """
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant" and not prefill:
        end -= 1
    kept = messages[:end]
    if all(is_blank(message.get("content")) for message in kept):
        return []
    if end < len(messages):
        notes.of_row("a last assistant message was taken for a reference answer, and left out")
    return [kept]


def by_user_turn(messages: list[Message], notes: DatasetWarnings) -> list[list[Message]]:
    """The file's replies are left out, because the server's own take their place."""
    turns: list[list[Message]] = []
    waiting: list[Message] = []
    remarks = {}
    for message in messages:
        role = message["role"]
        if role == "user" and is_blank(message["content"]):
            remarks["an empty user turn was left out"] = True
        elif role == "user":
            turns.append([*waiting, message])
            waiting = []
        elif role in _INSTRUCTIONS:
            waiting += [] if is_blank(message["content"]) else [message]
        elif role != "assistant":
            remarks["tool results were left out, with the replies that asked for them"] = True
        elif not turns:
            remarks["a reply that comes before any user turn was left out"] = True
    if waiting:
        remarks["a system message after the last user turn was left out"] = True
    for remark in remarks if turns else ():
        notes.of_row(remark)
    return turns


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == []
