"""Splits a fitted schema by type, for tool formats that write each type in their own syntax."""

from typing import Any

from tokenrig.chat_format.argument_types import ANY, kind_of
from tokenrig.chat_format.grammar.schema import Definitions, Node

_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OBJECT = ("properties", "required", "additionalProperties", "patternProperties")
_KEYWORDS: dict[str, tuple[str, ...]] = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": (*_OBJECT, "minProperties", "maxProperties"),
}
# Through references, a small schema can have exponentially many alternatives.
_MAX_VISITS = 2048
# Each argument is compiled with its own copy of the definitions that it needs. So that this can't
# grow quadratically, all copies share a budget of characters: the schema's size, plus this.
_SPARE_CHARACTERS = 400_000


class UnsupportedKeyword(Exception):
    """A schema keyword can't be enforced in this format. The argument is that keyword."""


class Shapes:
    def __init__(self, root: Node) -> None:
        self._definitions = Definitions(root.get("$defs", {}))
        self._characters_left = len(repr(root)) + _SPARE_CHARACTERS
        self._visits = 0

    def of(self, schema: Node | bool) -> list[Node]:
        """Returns the schema's alternatives.

        Each has one `type`, and only that type's keywords or `enum`.
        """
        self._visits = 0
        return self._split(schema)

    def standalone(self, schema: Node) -> tuple[Node, bool]:
        """Returns the schema with the definitions that it needs, and whether they all fitted."""
        if "$defs" in schema:
            return schema, True
        definitions, size, whole = self._definitions.nearest(schema, self._characters_left)
        self._characters_left -= size
        return {**schema, "$defs": definitions} if definitions else schema, whole

    def _definition(self, name: str) -> Any:
        if (size := self._definitions.sizes[name]) > self._characters_left:
            raise UnsupportedKeyword("$ref")
        self._characters_left -= size
        return self._definitions.named[name]

    def _split(self, schema: Node | bool) -> list[Node]:
        self._visits += 1
        if not isinstance(schema, dict):
            return self._split({}) if schema else []
        for key in filter(schema.__contains__, ("$ref", "allOf", "anyOf", "oneOf")):
            parts = schema[key]
            if key == "$ref":
                parts = [self._definition(parts.rpartition("/")[2])]
            if self._visits > _MAX_VISITS or (key == "allOf" and len(parts) != 1):
                raise UnsupportedKeyword(key)
            rest = {k: v for k, v in schema.items() if k not in (key, "$defs")}
            merged = (_merged(rest, part, key) for part in parts if part is not False)
            return [shape for part in merged for shape in self._split(part)]
        types = _types(schema)
        shapes = [
            {"type": name, **{k: schema[k] for k in _KEYWORDS.get(name, ()) if k in schema}}
            for name in types
        ]
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values is None:
            return shapes
        listed = [{**s, "enum": [v for v in values if _is(v, s["type"])]} for s in shapes]
        return [shape for shape in listed if shape["enum"]]


def _types(schema: Node) -> list[str]:
    stated = schema.get("type", sorted(ANY))
    return stated if isinstance(stated, list) else [stated]


def _is(value: Any, name: str) -> bool:
    if name == "integer":
        return kind_of(value) == "number" and value == int(value)
    return kind_of(value) == name


def _merged(rest: Node, part: Node, keyword: str) -> Node:
    merged = rest | part
    if "type" in rest and "type" in part:
        ours, theirs = _types(rest), _types(part)
        whole = all({"integer", "number"} & {*names} for names in (ours, theirs))
        common = [name for name in ours if name in theirs]
        merged["type"] = common + ["integer"] * (whole and not {"integer", "number"} & {*common})
    clashes = any(rest[key] != part[key] for key in rest.keys() & part.keys() - {"type"})
    if clashes or all(side.keys() & {*_OBJECT} for side in (rest, part)):
        raise UnsupportedKeyword(keyword)
    return merged
