"""Keeps keys out of everything that is stored or shown."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

import msgspec

# Shorter values are not secrets, and hiding them would garble messages.
_SHORTEST_SECRET = 5
_LONGEST_QUOTE = 300
# Unlike a word or a number, these can't be part of a reply's own syntax.
_UNMISTAKABLE = re.compile(rb"(?=.*[A-Za-z])((?=.*[-\d]).{8,}|[^_]{12,})|.{32,}")
_SECRET_FIELD = re.compile(
    r"((?<!cache_)key|secret|password|token|authorization|connection_string)$", re.I
)


class Secrets(msgspec.Struct, frozen=True):
    """Any header value or query value may be a key, and servers repeat them in their errors.

    A secret gives way to as many stars, so that the places of a reply's reads still hold.
    """

    # Longest first, since one may hold another.
    unmistakable: tuple[bytes, ...] = ()
    others: tuple[bytes, ...] = ()

    @classmethod
    def of(cls, header_values: Iterable[str], query: str = "", extra: Any = None) -> "Secrets":
        pairs = (pair.partition("=") for pair in query.split("&"))
        in_query = [value if sign else name for name, sign, value in pairs if name != "api-version"]
        words = [word for value in (*header_values, *in_fields(extra)) for word in _words(value)]
        texts = {*words, *in_query, *map(unquote, in_query)}
        forms = {form for text in texts if len(text) >= _SHORTEST_SECRET for form in _forms(text)}
        found = sorted(forms, key=len, reverse=True)
        clear = tuple(filter(_UNMISTAKABLE.fullmatch, found))
        return cls(clear, tuple(secret for secret in found if secret not in clear))

    def joined(self, other: "Secrets") -> "Secrets":
        return Secrets(self.unmistakable + other.unmistakable, self.others + other.others)

    def hide(self, data: bytes) -> bytes:
        return _starred(data, (*self.unmistakable, *self.others))

    def hide_in_text(self, data: bytes) -> bytes:
        """For prompts and replies, where a placeholder key such as "token" is also a word."""
        return _starred(data, self.unmistakable)

    def hide_in_request(self, body: bytes) -> bytes:
        for secret in self.others:
            body = body.replace(b':"%b"' % secret, b':"%b"' % (b"*" * len(secret)))
        return self.hide_in_text(body)

    def hide_in_fields(self, fields: Any, name: str = "") -> Any:
        if isinstance(fields, dict):
            return {key: self.hide_in_fields(value, key) for key, value in fields.items()}
        if isinstance(fields, list):
            return [self.hide_in_fields(value, name) for value in fields]
        if not isinstance(fields, str):
            return fields
        hide = self.hide if _SECRET_FIELD.search(name) else self.hide_in_text
        return hide(fields.encode()).decode()

    def quote(self, text: str, longest: int = _LONGEST_QUOTE) -> str:
        return one_line(self.hide(text.encode(errors="replace")).decode(), longest)


def one_line(text: str, longest: int = _LONGEST_QUOTE) -> str:
    """A server's text, short and with no control character in it."""
    line = " ".join(text[: 10 * longest].split())
    if not line.isprintable():
        line = "".join(c if c.isprintable() else "?" for c in line)
    return line if len(line) <= longest else line[:longest] + "..."


def _starred(data: bytes, secrets: Iterable[bytes]) -> bytes:
    for secret in secrets:
        data = data.replace(secret, b"*" * len(secret))
    return data


def _forms(text: str) -> set[bytes]:
    in_json = msgspec.json.encode(text)[1:-1]
    forms = {text.encode(), quote(text, safe="").encode(), quote(text).encode()}
    forms |= {in_json, in_json.replace(b"/", b"\\/")}
    # As .NET and Gson write JSON.
    for escaped, shape in ((rb"[+&<>']", b"\\u%04X"), (rb"[=&<>']", b"\\u%04x")):
        parts = re.split(b"(%b)" % escaped, in_json)
        parts[1::2] = [shape % sign[0] for sign in parts[1::2]]
        forms.add(b"".join(parts))
    return forms


def _words(value: str) -> Iterator[str]:
    """The key is the last word of "Bearer KEY", and any value of "a=KEY; b=KEY"."""
    for item in re.split(r"[;,]", value):
        word = item.strip().rpartition(" ")[2]
        yield from (word, word.partition("=")[2].strip('"'))


def in_fields(value: Any, name: str = "") -> Iterator[str]:
    """The texts under names that mark them as secret."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from in_fields(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from in_fields(inner, name)
    elif isinstance(value, str) and _SECRET_FIELD.search(name):
        yield value
