"""Builds a conversation from the items or blocks that Responses and Messages spread it over."""

from collections.abc import Sequence
from typing import Any, Literal

from tokenrig.core.requests import Message, ToolCall
from tokenrig.protocol.signatures import Signatures

# A text, or an image or a file as a part in OpenAI's chat format.
Part = str | dict[str, Any]
Speaker = Literal["system", "developer", "user"]

_GAP = "\n\n"


def image(url: str, detail: str | None = None) -> Part:
    chosen = {"detail": detail} if detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": url, **chosen}}


def file(data_url: str, name: str | None) -> Part:
    return {"type": "file", "file": {"file_data": data_url, "filename": name or "document"}}


class History:
    """Joins the assistant's consecutive items into one message again.

    That message renders as the model wrote it, so the prefix cache still matches.
    """

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[ToolCall] = []
        # A chat's tool message holds only text, so media from results go into a user message after
        # the last result.
        self._shown: list[Part] = []
        self._signatures = Signatures()
        self._signed: dict[int, dict[str, Any]] = {}

    def say(self, role: Speaker, parts: Sequence[Part]) -> None:
        self._end_reply()
        self._signatures.message = {}
        if role == "user":
            parts, self._shown = [*self._shown, *parts], []
        self._end_results()
        texts = [part for part in parts if isinstance(part, str)]
        mixed = ({"type": "text", "text": p} if isinstance(p, str) else p for p in parts)
        listed = tuple(mixed) if len(texts) < len(parts) else ()
        self._messages.append(Message(role, _GAP.join(texts), parts=listed))

    def write(self, text: str) -> None:
        self._end_results()
        self._texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._end_results()
            self._thoughts.append(text)

    def call(self, call: ToolCall) -> None:
        self._end_results()
        self._calls.append(call)

    def sign(self, text: object, param: str) -> None:
        """Takes the opaque text that came with the reasoning of the reply that is being read."""
        if signatures := Signatures.decode(text, param):
            self._end_results()
            self._signatures.update(signatures)

    def result(self, call_id: str | None, parts: Sequence[Part]) -> None:
        self._end_reply()
        text = _GAP.join(part for part in parts if isinstance(part, str))
        self._messages.append(Message("tool", text, tool_call_id=call_id))
        self._shown += [part for part in parts if not isinstance(part, str)]

    def messages(self) -> tuple[Message, ...]:
        self._end_reply()
        self._end_results()
        return tuple(self._messages)

    def extra(self) -> dict[str, Any]:
        """The signatures of `messages`, in the form of `Generation.extra`."""
        return {"messages": self._signed} if self._signed else {}

    def _end_reply(self) -> None:
        if self._texts or self._thoughts or self._calls:
            fields, of_calls = self._signatures.message, self._signatures.calls
            signed = {i: of_calls.pop(c.id) for i, c in enumerate(self._calls) if c.id in of_calls}
            if fields or signed:
                self._signed[len(self._messages)] = (
                    fields | {"tool_calls": signed} if signed else fields
                )
            self._signatures.message = {}
            text, thought = "".join(self._texts), "".join(self._thoughts) or None
            self._messages.append(Message("assistant", text, None, thought, tuple(self._calls)))
            self._texts, self._thoughts, self._calls = [], [], []

    def _end_results(self) -> None:
        if self._shown:
            self.say("user", ())
