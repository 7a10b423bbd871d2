"""Keeps keys out of everything that is stored or shown.

It works on a reply's raw bytes in any of the APIs, so that keys are hidden before anything is
stored. Each hidden byte becomes one star, so offsets into the reply stay valid.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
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

# These are shown and stored as one text, so a key may run from one into the next.
_TEXT_FIELDS = (
    *(b"content", b"text", b"refusal", b"reasoning", b"reasoning_content", b"thinking"),
    *(b"summary", b"delta", b"name", b"arguments", b"partial_json"),
)
_FIELD = rb'"(%b)"\s*:\s*"([^"\\\n]*+(?:\\.[^"\\\n]*+)*+)"?'
_PIECE = re.compile(_FIELD % b"|".join(_TEXT_FIELDS))
_ANY_PIECE = re.compile(_FIELD % rb'[^"\\\n]++')
# Logprobs spell the text out again: as tokens, as their bytes, and among the likeliest tokens.
_SPELLING = re.compile(
    rb'"token"\s*:\s*"(?P<token>(?:[^"\\\n]|\\.)*+)'
    rb'|"(?:tokens"\s*:\s*\[|top_logprobs"\s*:\s*\[\s*\{(?=\s*"(?!token"|id"|bytes"|logprob")))'
    rb'(?P<tokens>(?:"(?:[^"\\\n]|\\.)*+"|[^"\]\n])*+)'
    rb'|"bytes"\s*:\s*\[(?P<bytes>[\d,\s]*+)'
)
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')
_INDEX = re.compile(rb'"index"\s*:\s*(\d+)')
_LATER_INDEX = re.compile(rb'"index"\s*:\s*[1-9]')
# A reply that ends in the middle of a key has this much of it starred, or more.
_TELLING_START = 12

_Piece = re.Match[bytes]


class Secrets(msgspec.Struct, frozen=True):
    """The values to hide. Any header or query value may be a key, and servers repeat them in
    errors.

    A secret is replaced by as many stars as it has bytes, so the offsets of reads stay valid.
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


def hide_in_reply(secrets: Secrets, body: bytes) -> bytes:
    """Stars each key that is whole in the body, or in any text that its chunks add up to."""
    if not secrets.unmistakable:
        return body
    starred = bytearray(secrets.hide_in_text(body))
    for pieces, text in chain(_texts(body), _other_texts(secrets.unmistakable, body)):
        if spans := list(_spans(secrets.unmistakable, text)):
            _star(starred, pieces, spans)
    return body if starred == body else _SPELLING.sub(_unspelled, bytes(starred))


def may_end_within_key(secrets: Secrets, body: bytes) -> bool:
    """Whether the chunks still to come could complete a key that these have begun."""
    keys = secrets.unmistakable
    return any(_begun(key, text, 1) for _, text in _texts(body) for key in keys)


def _unspelled(found: re.Match[bytes]) -> bytes:
    """Blanks out logprobs, which spell the text again, leaving JSON of the same length.

    The load tester reads no logprobs, so all of them can go.
    """
    if found["token"] is not None:
        rest = b"*" * len(found["token"])
    elif found["bytes"] is not None:
        rest = re.sub(rb"\d", b"1", found["bytes"])
    else:
        rest = _STRING.sub(lambda text: b'"%b"' % (b"*" * (len(text[0]) - 2)), found["tokens"])
    return found[0][: len(found[0]) - len(rest)] + rest


def _texts(body: bytes) -> Iterator[tuple[Sequence[_Piece], bytes]]:
    return _joinings(body, list(_PIECE.finditer(body)))


def _other_texts(keys: Sequence[bytes], body: bytes) -> Iterator[tuple[Sequence[_Piece], bytes]]:
    """A stream may build up any field. Only those with a piece that could start a key are read."""
    fields = {
        field
        for field, value in set(_ANY_PIECE.findall(body))
        if field not in _TEXT_FIELDS and any(_begun(key, value, 1) for key in keys)
    }
    if not fields:
        return
    pieces = [piece for piece in _ANY_PIECE.finditer(body) if piece[1] in fields]
    yield from _joinings(body, pieces)
    # One name may stand for two fields, such as a chunk's id and a call's. Their order tells.
    groups: dict[tuple[bytes, int], list[_Piece]] = defaultdict(list)
    seen: Counter[bytes] = Counter()
    end = 0
    for piece in pieces:
        if body.find(b"\n", end, piece.start()) >= 0:
            seen.clear()
        groups[piece[1], seen[piece[1]]].append(piece)
        seen[piece[1]] += 1
        end = piece.end()
    for group in groups.values():
        yield group, b"".join([piece[2] for piece in group])


def _joinings(body: bytes, pieces: list[_Piece]) -> Iterator[tuple[Sequence[_Piece], bytes]]:
    """Each way in which a reader may join the pieces: all, a field's, and a choice's or call's."""
    yield pieces, b"".join([piece[2] for piece in pieces])
    groups: dict[object, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        groups[piece[1]].append(piece)
    if _LATER_INDEX.search(body):
        line_end = -1
        for piece in pieces:
            if piece.start() > line_end:
                line_start = body.rfind(b"\n", 0, piece.start()) + 1
                line_end = body.find(b"\n", piece.end())
                line_end = len(body) if line_end < 0 else line_end
                indexes = tuple(_INDEX.findall(body, line_start, line_end))
            groups[piece[1], indexes].append(piece)
    for group in groups.values():
        if len(group) < len(pieces):
            yield group, b"".join([piece[2] for piece in group])


def _spans(keys: Sequence[bytes], text: bytes) -> Iterator[tuple[int, int]]:
    for key in keys:
        start = text.find(key)
        while start >= 0:
            yield start, start + len(key)
            start = text.find(key, start + len(key))
        if size := _begun(key, text, _TELLING_START):
            yield len(text) - size, len(text)


def _begun(key: bytes, text: bytes, least: int) -> int:
    """How much of the key's start the text ends with, or 0 if that is under `least` bytes."""
    tail = text[1 - len(key) :]
    start = tail.find(key[:least])
    while start >= 0 and not key.startswith(tail[start:]):
        start = tail.find(key[:least], start + 1)
    return 0 if start < 0 else len(tail) - start


def _star(body: bytearray, pieces: Sequence[_Piece], spans: list[tuple[int, int]]) -> None:
    """The spans are places in the text that the pieces add up to."""
    starts = [0, *accumulate(len(piece[2]) for piece in pieces)]
    for start, end in spans:
        while start < end:
            place = bisect_right(starts, start) - 1
            size = min(end, starts[place + 1]) - start
            at = pieces[place].start(2) + start - starts[place]
            body[at : at + size] = b"*" * size
            start += size
