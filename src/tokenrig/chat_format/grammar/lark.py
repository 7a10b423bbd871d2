"""Writes a grammar's text.

llguidance's lexer takes the longest match and never goes back. So markup that varies is always
one terminal together with the marker after it.
"""

import json
from collections.abc import Iterable

from tokenrig.chat_format.grammar.lark_string_formats import MOMENTS
from tokenrig.chat_format.grammar.schema import Node, mixes_keys, nodes_in

ANYTHING = "/(?s:.*)/"
BLANK = r"/[ \t\r\n]*/"
# One space or one indented line. Given more, a small model may write nothing else.
_SPACE = r" |\n[ \t]{0,32}"
SPACE = f"/({_SPACE})?/"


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
    """Each is compiled apart, so that the definitions of two schemas can't collide."""
    options = {"whitespace_pattern": _SPACE, "json_allow_general_unicode_escapes": True}
    if mixes_keys(schema):
        # Spelt with its code points, a declared key would pass for another, and get any value.
        options["json_allowed_escapes"] = 'nrbtf\\"'
    schema = json.loads(json.dumps(schema))
    for node in nodes_in(schema):
        if str(node.get("format")) in MOMENTS and "pattern" not in node:
            node["pattern"] = f"^({MOMENTS[node.pop('format')]})$"
    return "%json " + json.dumps({**schema, "x-guidance": options})


class Lark:
    """Each method gives a name for its expression, and the same name for the same one."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def terminal(self, *parts: str) -> str:
        return self._named("T", "", " ".join(parts))

    def shortest(self, *parts: str) -> str:
        """A terminal that ends as soon as it can, and so wins over all that would go on."""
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
