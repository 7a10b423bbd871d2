"""Converts a value in JSON, Python or Gemma syntax to JSON, as it streams in.

Valid JSON passes through unchanged. Nothing is repaired, so a broken value stays broken.
"""

import json
import math
import re
from json.encoder import encode_basestring

from tokenrig.chat_format.parsing.text_stream import Sink, TextStream, Waits, marker_set
from tokenrig.chat_format.tool_formats.syntax import Value

JSON = Value()
_QUOTES = ('"', "'", '"""', "'''")
_RAW_QUOTES = tuple(f"r{quote}" for quote in _QUOTES)
_PUNCTUATION = tuple("{}[](),:=")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_PYTHON_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?", re.ASCII)
_PYTHON_ESCAPES = {"'": "'", "a": r"\u0007", "v": r"\u000b", "\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]


def read_value(source: TextStream, emit: Sink, stops: tuple[str, ...], style: Value) -> Waits[None]:
    """Reads to the end of the value, or up to one of `stops` that is outside a string."""
    quotes = (*_QUOTES, style.quote) if style.quote else (*_QUOTES, *_RAW_QUOTES)
    tokens = marker_set(*stops, *quotes, *_PUNCTUATION)
    word_ends = marker_set(*stops, *_PUNCTUATION, *" \t\r\n")
    # The JSON closing bracket of each container that is still open.
    closers: list[str] = []
    # A comma waits for the next token, since JSON allows none before a closing bracket.
    comma, wants_key = "", False
    while True:
        space = yield from source.spaces()
        token = yield from source.sees(tokens)
        if token in stops or source.exhausted or (not closers and token in tuple("}]),:=")):
            emit(comma + space if source.exhausted else comma)
            return
        emit(space if token in ("}", "]", ")") else comma + space)
        source.take(len(token or ""))
        comma, is_key, wants_key = "", wants_key, False
        if token is None and is_key:
            emit(encode_basestring((yield from _bare_key(source, stops, style))))
        elif token is None:
            pieces: list[str] = []
            yield from source.until(word_ends, pieces.append)
            emit(_scalar("".join(pieces)))
        elif token in quotes:
            emit('"')
            if (yield from read_string(source, token, emit, style)):
                emit('"')
        elif token in "{[(":
            wants_key = token == "{" or (not closers and token == style.opener)
            closers.append("}" if wants_key else "]")
            emit("{" if wants_key else "[")
        elif token in "}])":
            closer = closers.pop()
            emit(closer if token == ")" else token)
        elif token == ",":
            comma, wants_key = token, closers[-1] == "}"
        else:
            emit(": " if token == "=" and style.style == "python" else token)
        if not closers:
            return


def read_string(source: TextStream, quote: str, emit: Sink, style: Value) -> Waits[bool]:
    """Reads a string, starting after its opening quote.

    Each piece is emitted with JSON's escapes. Returns False if the string never closes.
    """
    raw, quote = quote in _RAW_QUOTES, quote.removeprefix("r")
    ends = marker_set(quote) if quote == style.quote else marker_set(quote, "\\")
    while found := (yield from source.until(ends, lambda text: emit(escaped(text)))):
        if source.take(len(found)) == quote:
            return True
        if raw:
            yield from source.peek()
            emit(escaped(found + source.take(1)))
        else:
            emit((yield from _escape(source, python=style.style == "python" or quote != '"')))
    return False


def to_json(text: str) -> tuple[str, object] | None:
    """If the text is one literal, returns its JSON and its value, in which numbers are floats."""
    source, pieces = TextStream(), list[str]()
    source.feed(text.strip())
    source.end(cut=False)
    next(read_value(source, pieces.append, (), JSON), None)
    try:
        written = "".join(pieces)
        # `int` rejects NaN, as JSON does. It also rejects very long integers, so those are parsed
        # as floats.
        value = json.loads(written, parse_constant=int, parse_int=float)
    except (ValueError, RecursionError):
        return None
    return (written, value) if source.exhausted else None


def _bare_key(source: TextStream, stops: tuple[str, ...], style: Value) -> Waits[str]:
    """Reads an unquoted key, as Gemma writes them. A key like og:title ends at its last colon."""
    pieces: list[str] = []
    yield from source.until(marker_set(*stops, *(":,}" if style.quote else ":,}=)")), pieces.append)
    while style.quote:
        start, more = source.hold(), [":"]
        ends = marker_set(*stops, *_QUOTES, style.quote, *_PUNCTUATION)
        if not (
            (yield from source.takes(":")) and (yield from source.until(ends, more.append)) == ":"
        ):
            source.back_to(start)
            source.release()
            break
        pieces += more
    return "".join(pieces).rstrip()


def _scalar(word: str) -> str:
    if len(word) > 64 or _JSON_NUMBER.fullmatch(word):
        return word
    try:
        return str(int(word, 0))
    except ValueError:
        if _PYTHON_FLOAT.fullmatch(word) and not word.isdigit():
            number = float(word.replace("_", ""))
            return repr(number) if math.isfinite(number) else word
    return _WORDS.get(word, word)


def _escape(source: TextStream, *, python: bool) -> Waits[str]:
    """Reads an escape after its backslash. An unknown escape keeps the backslash, as in Python."""
    letter = yield from source.peek()
    if not letter or letter in '"\\bfnrt' or (letter == "/" and not python):
        return "\\" + source.take(1)
    if letter in _PYTHON_ESCAPES:
        return _PYTHON_ESCAPES[source.take(1)]
    if letter in "01234567":
        return json.dumps(chr(int((yield from _digits(source, 3, "01234567")), 8)))[1:-1]
    if letter not in _HEX_DIGITS:
        return "\\\\"
    count = _HEX_DIGITS[source.take(1)]
    digits = yield from _digits(source, count, "0123456789abcdefABCDEF")
    if letter == "u" and (len(digits) == count or source.exhausted):
        return f"\\u{digits}"
    if len(digits) < count or int(digits, 16) > 0x10FFFF:
        return f"\\\\{letter}{digits}"
    return json.dumps(chr(int(digits, 16)))[1:-1]


def _digits(source: TextStream, most: int, allowed: str) -> Waits[str]:
    digits = ""
    while len(digits) < most and (digit := (yield from source.peek())) and digit in allowed:
        digits += source.take(1)
    return digits
