"""Arguments as one literal, in Python's spelling or in Gemma's.

The parser reads JSON within both, so that stands in for any value that can't be enforced otherwise.
"""

from abc import abstractmethod
from collections.abc import Iterator

from tokenrig.chat_format.grammar.arguments import MEMBERS, MOST_KEYS, Arguments, python_words
from tokenrig.chat_format.grammar.arguments_raw import raw_string
from tokenrig.chat_format.grammar.lark import Lark, either, literal
from tokenrig.chat_format.grammar.schema import Demand, Node
from tokenrig.chat_format.grammar.shapes import Tangled

_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


class _Literals(Arguments):
    _separator = '"," / ?/'

    def __init__(self, lark: Lark, schema: Node, demand: Demand) -> None:
        super().__init__(lark, schema, demand)
        self._rules: dict[str, str] = {}

    @abstractmethod
    def _string(self, shape: Node) -> str: ...

    @abstractmethod
    def _entries(self, key: str, schema: Node, path: str) -> Iterator[str]:
        """As `_pairs`, for an object within the arguments."""

    def _value(self, schema: Node) -> str:
        if (known := repr(schema)) not in self._rules:
            name = self._rules[known] = self._lark.reserve()
            try:
                shapes = self._shapes.of(schema)
            except Tangled:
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
    def __init__(self, lark: Lark, schema: Node, demand: Demand, quote: str) -> None:
        super().__init__(lark, schema, demand)
        self._quote = quote

    def rule(self) -> str:
        """With its brackets."""
        return self._value(self._schema)

    def _pairs(self, key: str, schema: Node, path: str) -> Iterator[str]:
        yield f"{self._lark.terminal(key, literal(':'))} {self._value(schema)}"

    _entries = _pairs

    def _string(self, shape: Node) -> str:
        try:
            text = raw_string(shape, self._quote)
        except Tangled:
            return self._json(shape)
        return f"{self._lark.terminal(literal(self._quote))} {self._lark.shortest(text)}"
