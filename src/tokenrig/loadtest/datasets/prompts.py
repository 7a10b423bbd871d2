"""Finds what a record has to say, in whichever shape, and fits it to the endpoint."""

from typing import Any

from tokenrig.loadtest.datasets.columns import CONVERSATIONS, Layout
from tokenrig.loadtest.datasets.conversations import (
    Message,
    as_messages,
    as_one_turn,
    by_user_turn,
    is_blank,
    is_message,
)
from tokenrig.loadtest.datasets.fields import unpacked
from tokenrig.loadtest.datasets.findings import Flaw, Notes, listed, shown
from tokenrig.loadtest.rows import CONVERSING, Endpoint

_NOT_TEXT_FIELD = {"completions": "prompt", "embeddings": "input"}


class Prompts:
    def __init__(self, endpoint: Endpoint, by_turn: bool, notes: Notes) -> None:
        self._endpoint = endpoint
        self._by_turn = by_turn
        self._notes = notes

    def turns(
        self, record: dict[str, Any], layout: Layout, fields: dict[str, Any]
    ) -> list[list[Message]]:
        """Empty if the record says nothing. A prompt that is not text is added to `fields`."""
        keys = [key for key in layout.prompts if not is_blank(record[key])]
        if not keys:
            return []
        key, *others = keys
        name, value = layout.names[key], record[key]
        if name == "instruction" and isinstance(value, str):
            # Alpaca calls the material for an instruction `input`.
            material = layout.keys.get("input")
            if material in others:
                others.remove(material)
                value = f"{value}\n\n{record[material]}"
        if others:
            self._notes.of_row(f"{key!r} was sent, and not {listed(others)}")
        if name in ("messages", "turns", *CONVERSATIONS):
            turns = self._conversation(name, unpacked(key, value, list), fields)
        elif isinstance(value, str):
            if value.startswith('[{"role"'):
                self._notes.of_row(f"{key!r} was sent as text. For messages, name it 'messages'")
            turns = [[{"role": "user", "content": value}]]
        else:
            turns = self._not_text(key, value, fields)
        if turns and layout.systems:
            self._add_system(record, layout.systems, turns[0])
        return turns if self._endpoint in CONVERSING else self._as_text(turns, fields)

    def _conversation(
        self, name: str, items: list[Any], fields: dict[str, Any]
    ) -> list[list[Message]]:
        if name == "turns":
            items = [{"role": "user", "content": i} if isinstance(i, str) else i for i in items]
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
            raise Flaw(f"{key!r} is {shown(value)}. Make it text, in double quotes.")
        if is_message(value[0]):
            return self._conversation("messages", value, fields)
        if all(isinstance(part, dict) and "type" in part for part in value):
            return [[{"role": "user", "content": value}]]
        if self._endpoint in CONVERSING or not all(type(v) in (str, int, list) for v in value):
            raise Flaw(
                f"{key!r} is a list, which {self._endpoint} can't take. Make it text, "
                "name it 'turns' for a conversation, or change --endpoint."
            )
        fields[_NOT_TEXT_FIELD[self._endpoint]] = value
        return [[]]

    def _add_system(self, record: dict[str, Any], keys: list[str], first: list[Message]) -> None:
        for key in keys:
            text = record[key]
            if is_blank(text):
                continue
            if not isinstance(text, str | list):
                raise Flaw(f"{key!r} is {shown(text)}. Make it text, or rename the column.")
            if first and first[0]["role"] not in ("system", "developer"):
                first.insert(0, {"role": "system", "content": text})
            elif not first or first[0]["content"] != text:
                self._notes.of_row(f"{key!r} was not sent, as the prompt leaves no place for it")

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

    def _needs_chat(self, what: str) -> Flaw:
        return Flaw(
            f"the row has {what}, and {self._endpoint} takes only text. "
            "Use --endpoint chat, or rows of plain prompts."
        )
