"""Strings that are written as they are, up to a marker which they can't hold."""

import re
from itertools import pairwise

from tokenrig.chat_format.grammar.lark import ANYTHING, either, literal, regex
from tokenrig.chat_format.grammar.lark_string_formats import FORMATS
from tokenrig.chat_format.grammar.schema import Node
from tokenrig.chat_format.grammar.shapes import Tangled

# Beside a complement, llguidance unrolls repetitions, and past 100 may give up in mid-reply.
_MOST_UNROLLED = 64
_ANY = "(?s:.*)"
_PIECE = re.compile(r"(?s)\[\^?\]?(?:\\.|[^\]\\])*\]|\{[0-9,]+\}|\\[pPux]\{.*?\}|\\.|.")
# JSON Schema's are ASCII.
_ESCAPES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_ESCAPES |= {r"\/": "/", "\n": r"\n", "\r": r"\r"}


def is_free(shape: Node) -> bool:
    return shape.keys() == {"type"}


def raw_string(shape: Node, end: str, pad: str = "") -> str:
    """The text, `pad` and `end`, for a terminal that ends as soon as it can.

    Raises `Tangled` with a keyword that can't be enforced beside the others.
    """
    marker = literal(end)
    if is_free(shape):
        return f"{ANYTHING} {marker}"
    least, most = int(shape.get("minLength", 0)), shape.get("maxLength")
    if least > _MOST_UNROLLED:
        raise Tangled("minLength")
    if not shape.keys() & {"enum", "pattern", "format"}:
        return _counted(least, most, end, pad)
    parts = [_length(least, most)] if least or most is not None else []
    if "enum" in shape:
        if not (values := [literal(value) for value in shape["enum"] if end not in value]):
            raise Tangled("enum")
        parts.append(either(values))
    if "format" in shape:
        if shape["format"] not in FORMATS:
            raise Tangled("format")
        parts.append(regex(FORMATS[shape["format"]]))
    if "pattern" in shape:
        pieces = _whole(shape["pattern"])
        atoms = re.findall(r"(?s)\\.|.", "".join(pieces))
        parts.append(regex("".join(_ESCAPES.get(atom, atom) for atom in atoms)))
        if any(_may_match(piece, end[0]) for piece in pieces):
            parts.append(f"~({ANYTHING} {marker} {ANYTHING})")
            if most is not None and most > _MOST_UNROLLED:
                raise Tangled("maxLength")
            if _unrolled(pieces) > _MOST_UNROLLED:
                raise Tangled("pattern")
    return f"({' & '.join(parts)}) {literal(pad)} {marker}"


def _length(least: int, most: float | None) -> str:
    return f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"


def _counted(least: int, most: int | None, end: str, pad: str) -> str:
    """Any marker ends the terminal, so only the text's start needs an intersection."""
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
    """The pieces of an expression that matches a whole text if `pattern` is found in it."""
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
        raise Tangled("pattern")
    return pieces[1:]


def _unrolled(pieces: list[str]) -> int:
    """An upper bound on how deep its counted repetitions go."""
    total = 0
    for before, piece in pairwise(pieces):
        if piece[0] == "{":
            count = max(map(int, re.findall("[0-9]+", piece)), default=0)
            total = max(total, 1) * count if before == ")" else total + count
    return total


def _may_match(piece: str, character: str) -> bool:
    """Errs towards yes."""
    if piece[0] != "[":
        return piece in (".", _ANY, character) or bool(re.match(r"\\[^dwsnrt./\\+*?()|$-]", piece))
    return not re.fullmatch(r"\[(a-[f-z]|A-[F-Z]|[01]-9|\\[dws./-]|[\w .@/+])*-?\]", piece)
