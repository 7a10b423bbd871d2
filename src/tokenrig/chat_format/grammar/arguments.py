"""Grammars for tool arguments that are not JSON: tags, Python keywords, or Gemma's syntax.

Keys may come in any order. Each appears at most once, and every required key must appear. The
parser also accepts JSON values inside Python's and Gemma's syntax, so the grammar falls back to
JSON for a value that it can't enforce otherwise.

The module also writes the terminals for raw strings, which are unescaped and end at a marker.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise

from tokenrig.chat_format.grammar.lark import (
    ANYTHING,
    FORMATS,
    Lark,
    either,
    json_value,
    literal,
    regex,
    spelt,
)
from tokenrig.chat_format.grammar.schema import Node, RequestedSchema
from tokenrig.chat_format.grammar.shapes import Shapes, UnsupportedKeyword
from tokenrig.chat_format.tool_formats.syntax import Key, Kind, Tagged, markers_in

# The characters that every format allows in a key.
_LETTER = r"""[^\s\x00-\x1f{}\[\](),:='"<>&\\]"""
_KEY = re.compile(f"{_LETTER}(({_LETTER}| ){{0,62}}{_LETTER})?")
_ANY_KEY = f"/{_KEY.pattern}/"
MEMBERS = {"type", "properties", "required", "additionalProperties"}
# llguidance tracks the keys seen so far in the bits of one 64-bit word.
MOST_KEYS = 64
_PYTHON = {True: '"True"', False: '"False"', None: '"None"'}

# When a regex is combined with a complement (~), llguidance unrolls its counted repetitions. Above
# 100 of them, it may fail in the middle of a reply.
_MAX_UNROLLED = 64
_ANY = "(?s:.*)"
_PIECE = re.compile(r"(?s)\[\^?\]?(?:\\.|[^\]\\])*\]|\{[0-9,]+\}|\\[pPux]\{.*?\}|\\.|.")
# In JSON Schema's patterns, these classes match only ASCII characters.
_ESCAPES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}

_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


class Arguments(ABC):
    _separator = ""

    def __init__(self, lark: Lark, schema: Node, requested: RequestedSchema) -> None:
        self._lark = lark
        self._schema = schema
        self._shapes = Shapes(schema)
        self._demand = requested

    def rule(self) -> str:
        """Returns the rule for the arguments, without any brackets around them."""
        try:
            shapes = self._shapes.of(self._schema)
            if len(shapes) != 1:
                raise UnsupportedKeyword("anyOf" if "anyOf" in self._schema else "oneOf")
        except UnsupportedKeyword as cause:
            self._forgo(f"'{cause}' at #")
            shapes = [{key: self._schema[key] for key in MEMBERS & self._schema.keys()}]
        for keyword in sorted(shapes[0].keys() - MEMBERS):
            self._forgo(f"'{keyword}' at #")
        return self._members(shapes[0], self._pairs)

    @abstractmethod
    def _pairs(self, key: str, schema: Node, path: str) -> Iterator[str]:
        """Yields the ways to write a key with its value. `key` is a fragment of a terminal."""

    def _key(self, key: str) -> str | None:
        """Returns the key as the format writes it, or None if the format can't express it."""
        return key if _KEY.fullmatch(key) else None

    def _forgo(self, what: str) -> None:
        self._demand.forgo(f"in this model's tool format, whose arguments are not JSON, {what}")

    def _json(self, schema: Node) -> str:
        standalone, whole = self._shapes.standalone(schema)
        if not whole:
            self._forgo("'$ref' from so many arguments to so many definitions")
        return self._lark.rule(json_value(standalone))

    def _members(self, shape: Node, pairs_of: Callable[[str, Node, str], Iterator[str]]) -> str:
        lark, others = self._lark, shape.get("additionalProperties", {})
        needed = dict.fromkeys(shape.get("required", ()), others)
        named: Node = needed | shape.get("properties", {})
        items, required = [], 0
        for key, schema in named.items():
            written = None if schema is False else self._key(key)
            path = f"#/properties/{key}"
            if written and (pairs := list(pairs_of(literal(written), schema, path))):
                items.append(lark.rule(either(pairs)))
                required += key in needed
            elif key in needed:
                self._forgo(f"'required' for the key {key!r}")
        extra = []
        if others is not False:
            key = f"({_ANY_KEY} & ~{either(map(literal, named))})" if named else _ANY_KEY
            extra = list(pairs_of(key, others, "#/additionalProperties"))
        if required > MOST_KEYS:
            self._forgo(f"'required' with more than {MOST_KEYS} keys")
        return self._in_any_order(items[:MOST_KEYS], required, items[MOST_KEYS:] + extra)

    def _in_any_order(self, once: list[str], required: int, repeatable: list[str]) -> str:
        """Returns a rule for items in any order. The first `required` of `once` must appear."""
        lark, required = self._lark, min(required, len(once))
        if not once and not repeatable:
            return lark.rule()
        rest, gap = lark.reserve(), self._separator and lark.terminal(self._separator)
        firsts = [f"{item} {rest}::{1 << bit:#x}" for bit, item in enumerate(once)]
        firsts += [f"{item} {rest}::0x0" for item in repeatable]
        later = [f'"" %if is_ones([0:{required}])' if required else '""']
        later += [
            f"{gap} {item} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, item in enumerate(once)
        ]
        lark.define(f"{rest}::_", later + [f"{gap} {item} {rest}::_" for item in repeatable])
        return lark.rule(" | ".join(firsts if required else ['""', *firsts]))


def python_words(shapes: list[Node]) -> list[str]:
    every = {"boolean": (True, False), "null": (None,)}
    plain = (shape for shape in shapes if shape["type"] in every)
    return [_PYTHON[value] for shape in plain for value in shape.get("enum", every[shape["type"]])]


_ESCAPES |= {r"\/": "/", "\n": r"\n", "\r": r"\r"}


def is_free(shape: Node) -> bool:
    return shape.keys() == {"type"}


def raw_string(shape: Node, end: str, pad: str = "") -> str:
    """Returns an expression for a raw string, then `pad` and `end`, for use in a lazy terminal.

    Raises `UnsupportedKeyword` for a keyword that can't be enforced together with the others.
    """
    marker = literal(end)
    if is_free(shape):
        return f"{ANYTHING} {marker}"
    least, most = int(shape.get("minLength", 0)), shape.get("maxLength")
    if least > _MAX_UNROLLED:
        raise UnsupportedKeyword("minLength")
    if not shape.keys() & {"enum", "pattern", "format"}:
        return _counted(least, most, end, pad)
    parts = [_length(least, most)] if least or most is not None else []
    if "enum" in shape:
        if not (values := [literal(value) for value in shape["enum"] if end not in value]):
            raise UnsupportedKeyword("enum")
        parts.append(either(values))
    if "format" in shape:
        if shape["format"] not in FORMATS:
            raise UnsupportedKeyword("format")
        parts.append(regex(FORMATS[shape["format"]]))
    if "pattern" in shape:
        pieces = _whole(shape["pattern"])
        atoms = re.findall(r"(?s)\\.|.", "".join(pieces))
        parts.append(regex("".join(_ESCAPES.get(atom, atom) for atom in atoms)))
        if any(_may_match(piece, end[0]) for piece in pieces):
            parts.append(f"~({ANYTHING} {marker} {ANYTHING})")
            if most is not None and most > _MAX_UNROLLED:
                raise UnsupportedKeyword("maxLength")
            if _unrolled(pieces) > _MAX_UNROLLED:
                raise UnsupportedKeyword("pattern")
    return f"({' & '.join(parts)}) {literal(pad)} {marker}"


def _length(least: int, most: float | None) -> str:
    return f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"


def _counted(least: int, most: int | None, end: str, pad: str) -> str:
    """Returns an expression for a raw string of `least` to `most` characters.

    The first end marker ends the terminal, so an intersection is needed only at the start of the
    text, to rule out a marker that comes too early.
    """
    ending = f"{literal(pad)}? {literal(end)}" if pad else literal(end)
    if not least:
        return f"{_length(0, most)} {ending}"
    early = f"({_length(0, least - 1)} {ending} {ANYTHING})"
    start = least + len(pad + end)
    if most is not None and most <= start:
        return f"(({_length(least, most)} {ending}) & ~{early})"
    rest = _length(0, most and most - start)
    long = f"({_length(start, start)} & ~{early}) {rest} {ending}"
    return either([_counted(least, start, end, pad), long])


def _whole(pattern: str) -> list[str]:
    """Rewrites a search pattern to match the whole text, and returns the new regex's pieces."""
    options: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    pieces = []
    for option in options:
        option = option[1:] if option[:1] == ["^"] else [_ANY, *option]
        option = option[:-1] if option[-1:] == ["$"] else [*option, _ANY]
        pieces += ["|", "(", *option, ")"]
    if {"^", "$", r"\A", r"\z", r"\Z"} & {*pieces}:
        raise UnsupportedKeyword("pattern")
    return pieces[1:]


def _unrolled(pieces: list[str]) -> int:
    """Returns an upper bound on the depth of the pattern's counted repetitions, once unrolled."""
    total = 0
    for before, piece in pairwise(pieces):
        if piece[0] == "{":
            count = max(map(int, re.findall("[0-9]+", piece)), default=0)
            total = max(total, 1) * count if before == ")" else total + count
    return total


def _may_match(piece: str, character: str) -> bool:
    """Whether a piece of a regex can match `character`. When in doubt, returns True."""
    if piece[0] != "[":
        return piece in (".", _ANY, character) or bool(re.match(r"\\[^dwsnrt./\\+*?()|$-]", piece))
    return not re.fullmatch(r"\[(a-[f-z]|A-[F-Z]|[01]-9|\\[dws./-]|[\w .@/+])*-?\]", piece)


class _Literals(Arguments):
    _separator = '"," / ?/'

    def __init__(self, lark: Lark, schema: Node, requested: RequestedSchema) -> None:
        super().__init__(lark, schema, requested)
        self._rules: dict[str, str] = {}

    @abstractmethod
    def _string(self, shape: Node) -> str: ...

    @abstractmethod
    def _entries(self, key: str, schema: Node, path: str) -> Iterator[str]:
        """Like `_pairs`, but for an object that is nested inside the arguments."""

    def _value(self, schema: Node) -> str:
        if (known := repr(schema)) not in self._rules:
            name = self._rules[known] = self._lark.reserve()
            try:
                shapes = self._shapes.of(schema)
            except UnsupportedKeyword:
                shapes = []
            options = [*map(self._spelling, shapes), *python_words(shapes)]
            self._lark.define(name, options or [self._json(schema)])
        return self._rules[known]

    def _spelling(self, shape: Node) -> str:
        kind = shape["type"]
        if kind == "string":
            return self._string(shape)
        if kind == "object" and shape.keys() <= MEMBERS:
            keys = {*shape.get("properties", ()), *shape.get("required", ())}
            if len(keys) <= MOST_KEYS and all(map(self._key, keys)):
                return f'"{{" {self._members(shape, self._entries)} "}}"'
        if kind == "array" and shape.keys() <= {"type", "items", "minItems", "maxItems"}:
            least, most = shape.get("minItems", 0), shape.get("maxItems")
            if isinstance(items := shape.get("items", {}), dict) and most != 0:
                item, gap = self._value(items), self._lark.terminal(self._separator)
                count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
                more = "" if most == 1 else f"({gap} {item}){count}"
                return f'"[" ({item} {more}){"" if least else "?"} "]"'
        return self._json(shape)


class PythonArguments(_Literals):
    def _pairs(self, key: str, schema: Node, path: str) -> Iterator[str]:
        yield f"{self._lark.terminal(key, literal('='))} {self._value(schema)}"

    def _entries(self, key: str, schema: Node, path: str) -> Iterator[str]:
        quoted = either(f"{quote} {key} {quote}" for quote in map(literal, "'\""))
        yield f"{self._lark.terminal(quoted, '/: ?/')} {self._value(schema)}"

    def _string(self, shape: Node) -> str:
        single = [_SINGLE_QUOTED] if len(shape) == 1 else []
        if shape.keys() == {"type", "enum"}:
            plain = (v for v in shape["enum"] if v.isprintable() and not {"'", "\\"} & {*v})
            single = [literal(f"'{value}'") for value in plain]
        double = self._json(shape)
        return either([double, self._lark.terminal(either(single))]) if single else double


class BareArguments(_Literals):
    def __init__(self, lark: Lark, schema: Node, requested: RequestedSchema, quote: str) -> None:
        super().__init__(lark, schema, requested)
        self._quote = quote

    def rule(self) -> str:
        """Returns the rule for the arguments. In this format it includes the brackets."""
        return self._value(self._schema)

    def _pairs(self, key: str, schema: Node, path: str) -> Iterator[str]:
        yield f"{self._lark.terminal(key, literal(':'))} {self._value(schema)}"

    _entries = _pairs

    def _string(self, shape: Node) -> str:
        try:
            text = raw_string(shape, self._quote)
        except UnsupportedKeyword:
            return self._json(shape)
        return f"{self._lark.terminal(literal(self._quote))} {self._lark.shortest(text)}"


class TaggedArguments(Arguments):
    def __init__(self, lark: Lark, schema: Node, requested: RequestedSchema, body: Tagged) -> None:
        super().__init__(lark, schema, requested)
        self._body = body
        self._says_kind = any(isinstance(piece, Kind) for piece in body.key)

    def _key(self, key: str) -> str | None:
        pattern = self._body.key
        place, slot = next((i, p) for i, p in enumerate(pattern) if isinstance(p, Key))
        key = key.replace("&", "&amp;").replace('"', "&quot;") if slot.escaped else key
        unfit = "\n" in key or len(key) > 255 or next(markers_in(pattern[place:])) in key
        return None if unfit else key

    def _pairs(self, key: str, schema: Node, path: str) -> Iterator[str]:
        lark, body = self._lark, self._body
        try:
            shapes = self._shapes.of(schema)
        except UnsupportedKeyword as keyword:
            self._forgo(f"'{keyword}' at {path}")
            shapes = self._shapes.of({})
        pad = r'"\n"' if body.padded else '""'
        end = f"{pad} {literal(body.end)}"
        strings = [shape for shape in shapes if shape["type"] == "string"]
        others = [shape for shape in shapes if shape["type"] != "string"]
        if strings:
            texts = either(self._text(shape, path) for shape in strings)
            yield f"{lark.terminal(spelt(body.key, key, raw=True), pad)} {lark.shortest(texts)}"
        if any("enum" not in shape for shape in strings) and not self._says_kind:
            # The lexer matches every value as a string, and the parser decides its type afterwards.
            # So constraints on the other types can't be enforced.
            if any(len(shape) > 1 or shape["type"] == "integer" for shape in others):
                union = next((k for k in ("anyOf", "oneOf", "$ref") if k in schema), "type")
                self._forgo(f"'{union}' at {path}, between a string and another type,")
            if any(map(is_free, strings)):
                return
        if others:
            values = either([*map(self._json, others), *python_words(others)])
            yield f"{lark.terminal(spelt(body.key, key), pad)} {values} {lark.terminal(end)}"

    def _text(self, shape: Node, path: str) -> str:
        try:
            return raw_string(shape, self._body.end, "\n" * self._body.padded)
        except UnsupportedKeyword as keyword:
            self._forgo(f"'{keyword}' at {path}")
            return self._text({k: v for k, v in shape.items() if k != str(keyword)}, path)
