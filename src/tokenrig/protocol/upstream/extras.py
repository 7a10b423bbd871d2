"""Gathers the fields of a remote's reply that are its own, such as citations or a cost.

A stream spreads them over its chunks. They are joined here into what a whole reply would hold.
"""

from typing import Any

import msgspec

from tokenrig.core.events import Extras
from tokenrig.protocol.body import nests_deeper
from tokenrig.protocol.chunks import MalformedChunk, decode_reply
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.signatures import MOST_DEPTH, OF_EVERY_CALL, is_signature, signatures_in
from tokenrig.protocol.upstream.failures import bad_reply

Fields = dict[str, Any]

# At each level, the fields that become other events or that we write ourselves. `obfuscation` and
# `p` only pad a chunk, `type` marks a ping, and `channel` labels a single piece of text.
_REPLY_FIELDS = frozenset(
    {"id", "object", "created", "model", "choices", "usage", "timings", "obfuscation", "p", "type"}
)
_CHOICE_FIELDS = frozenset(
    {"index", "delta", "message", "text", "logprobs", "finish_reason", "stop_reason"}
)
_MESSAGE_FIELDS = frozenset(
    {"role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "channel"}
)
_CALL_FIELDS = frozenset({*OF_EVERY_CALL, "index"})
_USAGE_FIELDS = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
_DETAILS = {
    "prompt_tokens_details": "cached_tokens",
    "completion_tokens_details": "reasoning_tokens",
}
# The fields in which a block of reasoning has its text.
_REASONING_TEXT_FIELDS = ("text", "summary", "thinking")
_EMPTY: tuple[object, ...] = (None, "", [], {})

_PLAIN: msgspec.json.Decoder[Any] = msgspec.json.Decoder()


class _Pieces(list[str]):
    """A text that is still growing."""


class ExtrasReader:
    def __init__(self, secrets: Secrets, max_bytes: int) -> None:
        self._secrets = secrets
        self._bytes_left = max_bytes
        self._reply: Fields = {}
        self._last_of_reply: Fields = {}
        self._usage: Fields = {}
        self._choices: dict[int, Fields] = {}
        self._messages: dict[int, Fields] = {}
        self._signed: set[int] = set()
        # Until a message has had a field of the remote's own, there can be no `signatures`.
        self.has_message_fields = False

    def read(self, data: bytes) -> list[Fields]:
        """Takes a chunk that is known to be in OpenAI's format, and returns its untyped choices."""
        try:
            body: Fields = {} if nests_deeper(data, MOST_DEPTH) else decode_reply(data, _PLAIN)
        except MalformedChunk:
            # An unknown field holds a number too large for a float. The reply can do without it.
            return []
        # Most servers repeat their own fields in every chunk.
        if (own := _own(body, _REPLY_FIELDS)) and own != self._last_of_reply:
            self._last_of_reply = self._within_limit(own)
            self._reply.update(own)
        if usage := _own(body.get("usage"), _USAGE_FIELDS):
            for name, known in _DETAILS.items():
                usage[name] = _own(usage.get(name), frozenset({known}))
            self._usage = _own(usage)
        return body.get("choices") or []

    def read_choice(self, index: int, choice: Fields) -> None:
        if own := _own(choice, _CHOICE_FIELDS):
            _extend(self._choices.setdefault(index, {}), self._within_limit(own))

    def read_message(self, index: int, message: Fields, *, whole: bool) -> list[Fields]:
        """Takes a message or a piece of one. Gives the own fields of each of its calls."""
        if own := _own(message, _MESSAGE_FIELDS):
            self.has_message_fields = True
            gathered = self._messages.setdefault(index, {})
            for name, value in self._within_limit(own).items():
                gathered[name] = value if whole else _continued(name, gathered.get(name), value)
        calls = message.get("tool_calls")
        return [self._within_limit(_own(call, _CALL_FIELDS)) for call in calls] if calls else []

    def signatures(self, index: int) -> list[Extras]:
        """The signatures that the choice has so far. They are returned once at most."""
        if index in self._signed or index not in self._messages:
            return []
        if not (signed := signatures_in(self._messages[index])):
            return []
        self._signed.add(index)
        return [Extras(index, self._finished(signed))]

    def end(self, index: int, calls: dict[str, Fields]) -> list[Extras]:
        """All the own fields of a choice. Choice 0 also gets those of the reply as a whole."""
        found = [self._messages.get(index, {}), calls, self._choices.get(index, {})]
        found += [] if index else [self._reply, self._usage]
        return [Extras(index, *map(self._finished, found))] if any(found) else []

    def _within_limit(self, fields: Fields) -> Fields:
        self._bytes_left -= len(msgspec.json.encode(fields)) if fields else 0
        if self._bytes_left < 0:
            raise bad_reply("The remote's reply has too much besides its text. Ask for less.")
        return fields

    def _finished(self, fields: Fields) -> Fields:
        plain: Fields = _joined(fields)
        for name, blocks in plain.items():
            if isinstance(blocks, list) and is_signature(name):
                _number(blocks)
        # A field for debugging may repeat the request's headers.
        text = msgspec.json.encode(plain)
        hidden = self._secrets.hide_in_text(text)
        return plain if hidden == text else dict(self._secrets.hide_in_fields(plain))


def _own(fields: object, known: frozenset[str] = frozenset()) -> Fields:
    if not isinstance(fields, dict) or known.issuperset(fields):
        return {}
    return {k: value for k, value in fields.items() if k not in known and value not in _EMPTY}


def _extend(gathered: Fields, later: Fields) -> None:
    for name, value in later.items():
        if isinstance(value, list) and isinstance(gathered.get(name), list):
            gathered[name] += value
        else:
            gathered[name] = value


def _continued(name: str, earlier: Any, value: Any) -> Any:
    """The value of a message's field after one more piece of it has been streamed.

    A piece that only repeats the whole value adds nothing.
    """
    if isinstance(value, str):
        pieces = earlier if type(earlier) is _Pieces else _Pieces()
        pieces += [] if pieces == [value] else [value]
        return pieces
    if isinstance(value, list):
        items = earlier if type(earlier) is list else []
        if is_signature(name):
            for block in value:
                _add_block(items, block)
        elif items != value:
            items += value
        return items
    if isinstance(value, dict) and isinstance(earlier, dict):
        earlier.update(value)
        return earlier
    return value


def _add_block(blocks: list[Any], piece: Any) -> None:
    """Joins a streamed piece to the reasoning block that it continues, or starts a new block.

    A signature covers a block's whole text, so the provider would refuse it back in pieces.
    """
    if not isinstance(piece, dict):
        blocks.append(piece)
        return
    if not (blocks and isinstance(blocks[-1], dict) and _continues(blocks[-1], piece)):
        blocks.append({})
    block = blocks[-1]
    for name, value in piece.items():
        if name in _REASONING_TEXT_FIELDS and isinstance(value, str):
            if type(block.get(name)) is not _Pieces:
                block[name] = _Pieces()
            block[name] += [value] if value else []
        elif value not in _EMPTY or name not in block:
            block[name] = value


def _continues(block: Fields, piece: Fields) -> bool:
    def differs(name: str) -> bool:
        return bool(piece.get(name) and block.get(name) and piece[name] != block[name])

    def has_text(fields: Fields) -> bool:
        return any(map(fields.get, _REASONING_TEXT_FIELDS))

    if any(piece.get(name) != block.get(name) for name in ("type", "index")):
        return False
    after_its_end = block.get("signature") and has_text(block) and has_text(piece)
    return not (piece.get("data") or differs("id") or differs("signature") or after_its_end)


def _number(blocks: list[Any]) -> None:
    """Renumbers blocks that share an index, since OpenAI's SDK would merge them into one."""
    indexes = [block.get("index") if isinstance(block, dict) else None for block in blocks]
    if all(type(index) is int for index in indexes) and len(set(indexes)) < len(indexes):
        for place, block in enumerate(blocks):
            block["index"] = place


def _joined(value: Any) -> Any:
    """A copy in which every text is whole."""
    if type(value) is _Pieces:
        return "".join(value)
    if isinstance(value, dict):
        return {name: _joined(inner) for name, inner in value.items()}
    return list(map(_joined, value)) if isinstance(value, list) else value
