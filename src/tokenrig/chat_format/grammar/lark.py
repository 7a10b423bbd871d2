"""Writes a grammar in Lark's syntax, with terminals for markers and for string formats.

llguidance's lexer takes the longest match and never backtracks. So variable markup always shares
one terminal with the marker that follows it.
"""

import json
from collections.abc import Iterable

from tokenrig.chat_format.grammar.schema import Node, mixes_keys, nodes_in
from tokenrig.chat_format.tool_formats.syntax import Filler, Key, Kind, Name, Pattern

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,48}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_IN_URI = f"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"

ANYTHING = "/(?s:.*)/"
BLANK = r"/[ \t\r\n]*/"
# Allows one space, or one newline with indentation. If more is allowed, a small model may write
# nothing but whitespace.
_SPACE = r" |\n[ \t]{0,32}"
SPACE = f"/({_SPACE})?/"

_OTHER_KINDS = "/number|integer|boolean|null|array|object/"


def _groups(least: int, most: int) -> str:
    run = f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}})" if most else ""
    return f"{run}?" if most and not least else run


# These replace llguidance's built-in formats, which allow leap seconds, the year 0, and February 29
# in any year.
DATE_TIME_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}
FORMATS = DATE_TIME_FORMATS | {
    "duration": f"P({_CALENDAR}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@({_LABEL}\.){{1,4}}[A-Za-z]{{2,24}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,3}}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}+(#{_IN_URI}*)?",
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def lacking(part: str) -> str:
    """Any text in which `part` is not found."""
    return f"({ANYTHING} & ~({ANYTHING} {part} {ANYTHING}))"


def json_value(schema: Node) -> str:
    """Returns a `%json` expression.

    Each one is compiled separately, so that the definitions of two schemas can't collide.
    """
    options = {"whitespace_pattern": _SPACE, "json_allow_general_unicode_escapes": True}
    if mixes_keys(schema):
        # If Unicode escapes were allowed, a declared key written with them would count as an
        # undeclared key, and could take any value.
        options["json_allowed_escapes"] = 'nrbtf\\"'
    schema = json.loads(json.dumps(schema))
    for node in nodes_in(schema):
        if str(node.get("format")) in DATE_TIME_FORMATS and "pattern" not in node:
            node["pattern"] = f"^({DATE_TIME_FORMATS[node.pop('format')]})$"
    return "%json " + json.dumps({**schema, "x-guidance": options})


class Lark:
    """Builds a grammar. Methods return their expression's name, and equal ones share a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def terminal(self, *parts: str) -> str:
        return self._named("T", "", " ".join(parts))

    def shortest(self, *parts: str) -> str:
        """Defines a lazy terminal, which ends as early as it can, and wins over longer matches."""
        return self._named("r", "[lazy]", self.terminal(*parts))

    def rule(self, *parts: str) -> str:
        return self._named("r", "", " ".join(parts).strip() or '""')

    def reserve(self, prefix: str = "r") -> str:
        """A name to `define` later, for a rule that refers to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, head: str, options: Iterable[str]) -> None:
        self._lines.append(f"{head}: {' | '.join(options)}")

    def text(self, start: str) -> str:
        return "\n".join((f"start: {start}", *self._lines))

    def _named(self, prefix: str, attributes: str, body: str) -> str:
        if (key := (prefix, attributes, body)) not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key] + attributes, [body])
        return self._names[key]


def spelt(pattern: Pattern, name: str = '""', *, raw: bool = False) -> str:
    """Returns the expression that matches a format's pattern.

    `name` is the expression for the tool's name or the key. `raw` says that the value is a string.
    """
    parts = []
    for place, piece in enumerate(pattern):
        match piece:
            case Name() if any(isinstance(p, Filler) for p in pattern[place + 1 : place + 2]):
                # The filler must begin with a character that ends the name.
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
