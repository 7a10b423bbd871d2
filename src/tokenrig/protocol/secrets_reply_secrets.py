"""Finds a key that a reply repeats in pieces, such as a token in each chunk.

It works on a reply's bytes in any of the APIs, so that nothing is written down before it is
starred, and a piece gives way to as many stars as it has bytes.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

from tokenrig.protocol.secrets import Secrets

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
    """Still JSON, and as long as it was. The tester reads no logprobs, so all of them can go."""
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
