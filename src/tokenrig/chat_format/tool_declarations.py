"""Tools as a prompt lists them: as JSON, or as TypeScript."""

import json
from collections.abc import Iterable
from typing import Any

from tokenrig.chat_format.argument_types import referred
from tokenrig.core.requests import Tool

_SCALARS = {"integer": "number", **{name: name for name in ("string", "number", "boolean", "null")}}
# References can make a small schema endless, or exponential.
_MAX_REFERENCES = 64
_DEEPEST = 64


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def function_of(tool: Tool) -> dict[str, Any]:
    given = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {key: value for key, value in given.items() if value is not None}


def completed(tool: Tool) -> Tool:
    """With everything that templates take for granted: descriptions, single types, properties."""
    parameters = _complete({"type": "object", **(tool.parameters or {})})
    return Tool(tool.name, tool.description or "", parameters)


def _complete(given: object) -> dict[str, Any]:
    schema = dict(given) if isinstance(given, dict) else {}
    options = [schema, *_alternatives(schema)]
    kinds = [kind for option in options for kind in _kinds(option)]
    implied = "object" if {"properties", "$ref"} & schema.keys() else "string"
    schema["type"] = next((kind for kind in kinds if kind != "null"), implied)
    description = str(schema.get("description") or "")
    if len(set(kinds)) > 1:
        description = f"{description} ({' or '.join(dict.fromkeys(kinds))})".lstrip()
    schema["description"] = description
    if schema["type"] == "object":
        schema["properties"] = {key: _complete(one) for key, one in _properties(schema).items()}
        schema.setdefault("required", [])
    elif schema["type"] == "array":
        schema["items"] = _complete(schema.get("items"))
    return schema


def json_lines(tools: Iterable[Tool]) -> str:
    return "\n".join(as_json(function_of(tool)) for tool in tools)


def typescript(tools: Iterable[Tool]) -> str:
    return "\n\n".join(_Signature(tool).text() for tool in tools)


class _Signature:
    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._notes = (tool.description or "").splitlines()
        self._open: set[int] = set()
        self._references = 0

    def text(self) -> str:
        schema = self._tool.parameters or {}
        target = referred(schema, schema.get("$ref"))
        fields = self._fields(target if isinstance(target, dict) else schema, "")
        comment = "".join(f" * {line}\n".replace("*/", "* /") for line in self._notes)
        return f"/**\n{comment} */\nfunction {self._tool.name}({fields}): any {{}}"

    def _fields(self, schema: dict[str, Any], path: str) -> str:
        required, fields = schema.get("required"), []
        for key, one in _properties(schema).items():
            if note := _note(one):
                self._notes += f"@param {path}{key} - {note}".splitlines()
            optional = "" if isinstance(required, list) and key in required else "?"
            name = key if key.isidentifier() else as_json(key)
            fields.append(f"{name}{optional}: {self._type(one, f'{path}{key}.')}")
        return ", ".join(fields)

    def _type(self, schema: object, path: str) -> str:
        if not isinstance(schema, dict) or id(schema) in self._open or len(self._open) > _DEEPEST:
            return "any"
        self._open.add(id(schema))
        name = self._stated(schema, path)
        self._open.remove(id(schema))
        return name

    def _stated(self, schema: dict[str, Any], path: str) -> str:
        if (reference := schema.get("$ref")) is not None:
            self._references += 1
            if self._references > _MAX_REFERENCES:
                return "any"
            return self._type(referred(self._tool.parameters, reference), path)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values and isinstance(values, list):
            return " | ".join(map(as_json, values))
        if options := _alternatives(schema):
            sign = " & " if "allOf" in schema else " | "
            return sign.join(dict.fromkeys(self._type(option, path) for option in options))
        kinds = dict.fromkeys(_kinds(schema) or ["object" if _properties(schema) else "any"])
        return " | ".join(self._of_kind(kind, schema, path) for kind in kinds)

    def _of_kind(self, kind: str, schema: dict[str, Any], path: str) -> str:
        if kind == "array":
            item = self._type(schema.get("items"), path)
            return f"({item})[]" if " | " in item or " & " in item else f"{item}[]"
        if kind == "object":
            return f"{{ {self._fields(schema, path)} }}" if _properties(schema) else "object"
        return _SCALARS.get(kind, "any")


def _note(schema: object) -> str:
    """Its description, and the bounds and defaults that a type can't say."""
    if not isinstance(schema, dict):
        return ""
    said = ("type", "title", "description", "const", "$ref")
    facts = [
        f"({key}: {as_json(value)})"
        for key, value in schema.items()
        if key == "default" or not (key in said or isinstance(value, dict | list | bool))
    ]
    return " ".join([str(schema.get("description") or ""), *facts]).strip()


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return named if isinstance(named := schema.get("properties"), dict) else {}


def _kinds(schema: dict[str, Any]) -> list[str]:
    given = schema.get("type")
    return [k for k in (given if isinstance(given, list) else [given]) if isinstance(k, str)]


def _alternatives(schema: dict[str, Any]) -> list[dict[str, Any]]:
    lists = (schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
    return [o for given in lists if isinstance(given, list) for o in given if isinstance(o, dict)]
