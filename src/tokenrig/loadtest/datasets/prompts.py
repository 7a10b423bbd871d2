"""Extracts a record's prompt or conversation, in any shape, and adapts it to the endpoint."""

import contextlib
import json
import re
from typing import Any

from tokenrig.loadtest.datasets.columns import CONVERSATIONS, PROMPTS, Layout, plain
from tokenrig.loadtest.datasets.conversations import (
    Message,
    as_messages,
    as_one_turn,
    by_user_turn,
    is_blank,
    is_message,
)
from tokenrig.loadtest.datasets.fields import unpacked
from tokenrig.loadtest.datasets.findings import DatasetError, DatasetWarnings, shown
from tokenrig.loadtest.datasets.literals import read_literal
from tokenrig.loadtest.rows import CONVERSING, Endpoint

_NOT_TEXT_FIELD = {"completions": "prompt", "embeddings": "input"}
_LISTS = ("messages", "turns", *CONVERSATIONS)
_LIKE_MESSAGES = re.compile(r"""\[\s*\{\s*["'](?:role|content|from|value)["']""")
_LIKE_TEXTS = re.compile(r"""\[["'].*["']\]""", re.DOTALL)


class Prompts:
    def __init__(self, endpoint: Endpoint, by_turn: bool, notes: DatasetWarnings) -> None:
        self._endpoint = endpoint
        self._by_turn = by_turn
        self._notes = notes

    def turns(
        self, record: dict[str, Any], layout: Layout, fields: dict[str, Any]
    ) -> tuple[list[list[Message]], list[str]]:
        """Returns the turns, and the prompt columns that were not used in them.

        There are no turns if the record has no prompt. A prompt that is not text is added to
        `fields`.
        """
        keys, unsent = _parts(record, layout)
        if not keys:
            return [], [*unsent, *layout.systems]
        key, name = keys[0], layout.names[keys[0]]
        value = _messages_if_any(record[key])
        if self._endpoint in CONVERSING and len(keys) == 1 and _is_mt_bench(name, value, layout):
            name, value = "turns", unpacked(key, value, list)
        # Under any name, a list of messages, parts or token ids is sent as such.
        structured = isinstance(value, list) and not _is_text(value)
        if len(keys) > 1 or not (name in PROMPTS or structured):
            value = _join(record, keys)
        if name in _LISTS:
            turns = self._conversation(name, unpacked(key, value, list), fields)
        elif isinstance(value, str):
            turns = [[{"role": "user", "content": value}]]
        else:
            turns = self._not_text(key, value, fields)
        if turns:
            _add_system(record, layout.systems, turns[0])
        turns = turns if self._endpoint in CONVERSING else self._as_text(turns, fields)
        # A system column counts as unused too, if the prompt left no place for it.
        return turns, [*unsent, *(k for k in layout.systems if not _opens(turns, record[k]))]

    def _conversation(
        self, name: str, items: list[Any], fields: dict[str, Any]
    ) -> list[list[Message]]:
        if name == "turns":
            items = list(map(_from_the_user, items))
        messages = as_messages(items)
        if name != "messages":
            # Dumps of chats annotate each message, and strict servers refuse unknown keys.
            messages = [{"role": m["role"], "content": m.get("content")} for m in messages]
        elif not self._by_turn:
            prefill = bool(fields.get("continue_final_message"))
            return as_one_turn(messages, self._notes, prefill=prefill)
        return by_user_turn(messages, self._notes)

    def _not_text(self, key: str, value: Any, fields: dict[str, Any]) -> list[list[Message]]:
        if not isinstance(value, list):
            raise DatasetError(f"{key!r} is {shown(value)}. Make it text, in double quotes.")
        if is_message(value[0]):
            return self._conversation("messages", value, fields)
        if all(isinstance(part, dict) and "type" in part for part in value):
            return [[{"role": "user", "content": value}]]
        if self._endpoint in CONVERSING or not all(type(v) in (str, int, list) for v in value):
            raise DatasetError(
                f"{key!r} is a list, which {self._endpoint} can't take. Make it text, "
                "name it 'turns' for a conversation, or change --endpoint."
            )
        fields[_NOT_TEXT_FIELD[self._endpoint]] = value
        return [[]]

    def _as_text(self, turns: list[list[Message]], fields: dict[str, Any]) -> list[list[Message]]:
        if len(turns) > 1:
            self._notes.of_row(f"only a conversation's first turn is sent to {self._endpoint}")
        if "tools" in fields or "functions" in fields:
            raise self._needs_chat("tools")
        for message in turns[0] if turns else ():
            if message["role"] not in ("system", "user"):
                raise self._needs_chat(f"a message from the {message['role']}")
            if not isinstance(message["content"], str):
                raise self._needs_chat("content that is not plain text")
        return turns[:1]

    def _needs_chat(self, what: str) -> DatasetError:
        return DatasetError(
            f"the row has {what}, and {self._endpoint} takes only text. "
            "Use --endpoint chat, or rows of plain prompts."
        )


def _is_mt_bench(name: str, value: Any, layout: Layout) -> bool:
    """Detects MT-Bench, whose `prompt` on Hugging Face is a list of turns.

    In other datasets, such a list may be separate prompts.
    """
    if name != "prompt" or "promptid" not in layout.keys:
        return False
    if isinstance(value, str):
        return "reference" in layout.keys and bool(_LIKE_TEXTS.fullmatch(value))
    return isinstance(value, list) and _is_text(value)


def _from_the_user(turn: Any) -> Any:
    """Makes a user message of a turn, which is text in MT-Bench and has no role in Arena-Hard."""
    if isinstance(turn, dict) and set(turn) == {"content"}:
        return {"role": "user", **turn}
    return {"role": "user", "content": turn} if isinstance(turn, str) else turn


def _parts(record: dict[str, Any], layout: Layout) -> tuple[list[str], list[str]]:
    """The columns that make up the prompt, in order, and those that were not used."""
    keys = [key for key in layout.prompts if not is_blank(record[key])]
    if layout.chosen:
        return keys, []
    used = keys[:1]
    context = [key for key in layout.contexts if not is_blank(record[key])]
    value = _messages_if_any(record[keys[0]]) if keys else ""
    if layout.prompts and isinstance(value, str) and not any(plain(k) in _LISTS for k in used):
        # Skip a passage that the prompt already contains. Numbers are a length or token ids, not a
        # passage.
        passage = [k for k in context if _is_text(record[k]) and _as_text(record[k]) not in value]
        if used and layout.names[used[0]] == "instruction":
            # Alpaca calls the text that an instruction applies to `input`, and Dolly calls it
            # `context`.
            used += [*passage, *(key for key in keys if layout.names[key] == "input")]
        else:
            # LongBench and SQuAD ask their question after the passage.
            used = [*passage, *used]
    return used, [key for key in (*keys, *context) if key not in used]


def _is_text(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "\n".join(value) if _is_text(value) else json.dumps(value, ensure_ascii=False)


def _join(record: dict[str, Any], keys: list[str]) -> str:
    for key in keys:
        if plain(key) in _LISTS or _is_conversation(_messages_if_any(record[key])):
            raise DatasetError(
                f"{key!r} holds messages, which can't be joined. Name it alone in --columns."
            )
    return "\n\n".join(_as_text(record[key]) for key in keys)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _messages_if_any(value: Any) -> Any:
    """Parses a list of messages that a cell holds as text, whatever the column's name."""
    if isinstance(value, str) and _LIKE_MESSAGES.match(value):
        with contextlib.suppress(ValueError):
            if _is_conversation(messages := read_literal(value)):
                return messages
    return value


def _add_system(record: dict[str, Any], keys: list[str], first: list[Message]) -> None:
    for key in keys:
        text = record[key]
        if is_blank(text):
            continue
        if not isinstance(text, str | list):
            raise DatasetError(f"{key!r} is {shown(text)}. Make it text, or rename the column.")
        if first and first[0]["role"] not in ("system", "developer"):
            first.insert(0, {"role": "system", "content": text})


def _opens(turns: list[list[Message]], text: Any) -> bool:
    return is_blank(text) or bool(turns and turns[0] and turns[0][0].get("content") == text)
