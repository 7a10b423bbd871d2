"""Which of JSON's types a tool's schema allows an argument. Integers count as numbers."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

ANY = frozenset({"string", "number", "boolean", "null", "array", "object"})
_KINDS: dict[type, str] = {str: "string", bool: "boolean", list: "array", dict: "object"}
# References can make a small schema endless, or exponential.
_MAX_VISITS = 512
_DEEPEST = 32
_INDEX = re.compile("0|[1-9][0-9]{0,8}")


def kind_of(value: object) -> str:
    return "null" if value is None else _KINDS.get(type(value), "number")


def argument_kinds(parameters: Mapping[str, Any] | None, key: str) -> frozenset[str]:
    """The JSON types that `key` may have. Where the schema is silent or invalid, that is all."""
    return _Walk(parameters).kinds(parameters, key, 0) or ANY


def referred(root: object, reference: object) -> object:
    """What a `$ref` within the schema points to, or None."""
    if not (isinstance(reference, str) and re.match("#(/|$)", reference)):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list) and _INDEX.fullmatch(step) and int(step) < len(root):
            root = root[int(step)]
            continue
        step = step.replace("~1", "/").replace("~0", "~")
        root = root.get(step) if isinstance(root, dict) else None
    return root


class _Walk:
    def __init__(self, root: object) -> None:
        self._root = root
        self._visits = 0

    def kinds(self, schema: object, key: str | None, depth: int) -> frozenset[str]:
        """Of the schema's property `key`, or without one of the schema itself."""
        self._visits += 1
        if not isinstance(schema, dict) or self._visits > _MAX_VISITS or depth > _DEEPEST:
            return ANY
        depth += 1
        if key is None:
            kinds = _stated(schema)
        elif isinstance(named := schema.get("properties"), dict) and key in named:
            kinds = self.kinds(named[key], None, depth)
        else:
            kinds = self.kinds(schema.get("additionalProperties"), None, depth)
        for part in (referred(self._root, schema.get("$ref")), *_listed(schema, "allOf")):
            kinds &= self.kinds(part, key, depth) if part else ANY
        if options := _listed(schema, "anyOf") + _listed(schema, "oneOf"):
            found = [self.kinds(option, key, depth) for option in options]
            # An alternative that doesn't name the property says nothing about it.
            told = [one for one in found if key is None or one != ANY]
            kinds &= frozenset[str]().union(*told) if told else ANY
        return kinds


def _stated(schema: dict[str, Any]) -> frozenset[str]:
    if values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        return frozenset(map(kind_of, values))
    names = _listed(schema, "type") or [schema.get("type")]
    kinds = ANY & {"number" if name == "integer" else str(name) for name in names}
    return (kinds | {"null"} if kinds and schema.get("nullable") is True else kinds) or ANY


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
