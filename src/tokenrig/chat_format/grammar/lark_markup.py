"""A format's patterns as parts of a terminal."""

from tokenrig.chat_format.grammar.lark import ANYTHING, either, literal, regex
from tokenrig.chat_format.tool_formats.syntax import Filler, Key, Kind, Name, Pattern

_OTHER_KINDS = "/number|integer|boolean|null|array|object/"


def spelt(pattern: Pattern, name: str = '""', *, raw: bool = False) -> str:
    """`name` is what stands for the tool or the key, and `raw` whether the value is a string."""
    parts = []
    for place, piece in enumerate(pattern):
        match piece:
            case Name() if any(isinstance(p, Filler) for p in pattern[place + 1 : place + 2]):
                # A filler must not run on from the name.
                ends = either(map(literal, piece.ends))
                parts.append(f"{name} (({spelt(pattern[place + 1 :])}) & ({ends} {ANYTHING}))")
                break
            case Name() | Key():
                parts.append(name)
            case Kind():
                word = piece.string if raw else piece.other
                parts.append(literal(word) if word else _OTHER_KINDS)
            case Filler():
                parts.append(regex(piece.regex))
            case " ":
                parts.append("/ ?/")
            case _:
                parts.append(r"/\n{0,2}/" if piece.isspace() else literal(piece))
    return " ".join(parts) or '""'
