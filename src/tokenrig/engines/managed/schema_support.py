"""Which keywords of a JSON schema a program enforces. Both programs silently ignore some."""

import re
from dataclasses import dataclass, replace
from typing import Any

from tokenrig.chat_format.grammar.schema import Node, RequestedSchema, fit, nodes_in

_NEVER = ("multipleOf", "minProperties", "maxProperties", "patternProperties", "additionalItems")
_TYPES = {"string", "integer", "number", "boolean", "null", "array", "object"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# The type that a schema must state for a keyword to be read.
_TYPED = dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "string")
_TYPED |= dict.fromkeys(("minItems", "maxItems"), "array")
# What stands beside one of these is not read.
_ALONE = {"$ref", "anyOf", "oneOf", "allOf"}
# Lookarounds, flags, back references, word boundaries and Unicode properties.
_IRREGULAR = re.compile(r"\(\?[^:]|\\[1-9bBpPk]")


@dataclass(frozen=True)
class SchemaSupport:
    # The values of `format` that it knows, and the types whose bounds it keeps.
    formats: frozenset[str]
    bounded: frozenset[str]

    def narrowed(self, requested: RequestedSchema) -> RequestedSchema:
        """The schema without what can't be enforced. For a strict one, raises and names the
        keyword.
        """
        return replace(requested, schema=fit(requested, self._takes))

    def _takes(self, schema: Node) -> bool:
        return all(self._enforces(key, node) for node in nodes_in(schema) for key in node)

    def _enforces(self, keyword: str, node: Node) -> bool:
        value, types = node[keyword], set(map(str, _listed(node.get("type"))))
        if keyword in _NEVER or (keyword in _TYPED and _TYPED[keyword] not in types):
            return False
        if keyword in _ALONE and node.keys() - {keyword, "type", "$defs"}:
            return False
        match keyword:
            case "type":
                return bool(types) and types <= _TYPES
            case "properties":
                return isinstance(value, dict)
            case "enum" | "anyOf" | "prefixItems":
                return isinstance(value, list) and bool(value)
            case "oneOf" | "allOf":
                return isinstance(value, list) and len(value) == 1
            case "required":
                named = node.get("properties") or ()
                return isinstance(value, list) and all(str(key) in named for key in value)
            case "format":
                return str(value) in self.formats and "pattern" not in node
            case "pattern":
                return isinstance(value, str) and not _IRREGULAR.search(value)
            case "minLength" | "maxLength" | "minItems" | "maxItems":
                return isinstance(value, int) and not node.keys() & {"pattern", "format"}
        if keyword not in _BOUNDS:
            return True
        numbers = types & {"integer", "number"}
        return type(value) in (int, float) and bool(numbers) and numbers <= self.bounded


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
