"""Arguments that are not JSON: between tags, as Python's keywords, or in Gemma's spelling.

Each key comes at most once, in any order, and the required ones all come.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from tokenrig.chat_format.grammar.lark import Lark, either, json_value, literal
from tokenrig.chat_format.grammar.schema import Demand, Node
from tokenrig.chat_format.grammar.shapes import Shapes, Tangled

# What every format can hold in a key.
_LETTER = r"""[^\s\x00-\x1f{}\[\](),:='"<>&\\]"""
_KEY = re.compile(f"{_LETTER}(({_LETTER}| ){{0,62}}{_LETTER})?")
_ANY_KEY = f"/{_KEY.pattern}/"
MEMBERS = {"type", "properties", "required", "additionalProperties"}
# llguidance tells which keys have come by the bits of one word.
MOST_KEYS = 64
_PYTHON = {True: '"True"', False: '"False"', None: '"None"'}


class Arguments(ABC):
    _separator = ""

    def __init__(self, lark: Lark, schema: Node, demand: Demand) -> None:
        self._lark = lark
        self._schema = schema
        self._shapes = Shapes(schema)
        self._demand = demand

    def rule(self) -> str:
        """What stands between the brackets, if the format has any."""
        try:
            shapes = self._shapes.of(self._schema)
            if len(shapes) != 1:
                raise Tangled("anyOf" if "anyOf" in self._schema else "oneOf")
        except Tangled as cause:
            self._forgo(f"'{cause}' at #")
            shapes = [{key: self._schema[key] for key in MEMBERS & self._schema.keys()}]
        for keyword in sorted(shapes[0].keys() - MEMBERS):
            self._forgo(f"'{keyword}' at #")
        return self._members(shapes[0], self._pairs)

    @abstractmethod
    def _pairs(self, key: str, schema: Node, path: str) -> Iterator[str]:
        """The ways to write a key, given as part of a terminal, with its value."""

    def _key(self, key: str) -> str | None:
        """None if the format has no way to write it."""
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
        """The first `required` of `once` must come."""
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
