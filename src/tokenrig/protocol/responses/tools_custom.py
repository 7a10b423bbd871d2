"""A custom tool takes plain text. Models know only functions, so it is one with one string."""

import json
import re
from typing import Any

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# An opening that is longer is found at the end, which spares a search for each piece.
_LONGEST_OPENING = 64
_HEX = "[0-9a-fA-F]"
_PIECE = re.compile(
    rf'[^"\\]+|"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\.?', re.S
)
_SURROGATE_PAIR = 12


def parameters(pattern: str | None) -> dict[str, Any]:
    text = {"type": "string"} | ({} if pattern is None else {"pattern": f"^(?:{pattern})$"})
    return {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }


def arguments_of(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputReader:
    """Gives the text out of a call's arguments as they come, the same however they are split."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._size = 0
        self._inside = self._closed = False

    def feed(self, arguments: str, *, last: bool = False) -> str:
        if self._closed:
            return ""
        self._unread.append(arguments)
        early, self._size = self._size < _LONGEST_OPENING, self._size + len(arguments)
        if not (self._inside or early or last):
            return ""
        text = "".join(self._unread)
        if not self._inside:
            if (opening := _OPENING.match(text)) is None:
                return _meant(text) if last else ""
            self._inside, text = True, text[opening.end() :]
        return self._string(text, last)

    def _string(self, text: str, last: bool) -> str:
        read = []
        self._unread = []
        for found in _PIECE.finditer(text):
            piece, at = found[0], found.start()
            if piece == '"':
                self._closed = True
                break
            may_grow = piece[:2] in ("\\", "\\u") and len(text) - at < _SURROGATE_PAIR
            if may_grow and not last:
                self._unread = [text[at:]]
                break
            read.append(_unescaped(piece) if piece[0] == "\\" else piece)
        return "".join(read)


def _unescaped(escape: str) -> str:
    try:
        return _whole_characters(json.loads(f'"{escape}"'))
    except ValueError:
        return escape


def _meant(arguments: str) -> str:
    """Of a model that gave the argument another name or place, or wrote no object at all."""
    try:
        given = json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return arguments
    if isinstance(given, dict) and len(given) <= 1:
        given = next(iter(given.values()), "")
    elif isinstance(given, dict):
        given = given.get("input")
    return _whole_characters(given) if isinstance(given, str) else arguments


def _whole_characters(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text)
