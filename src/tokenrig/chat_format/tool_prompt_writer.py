"""Calls as a model would write them, for prompts whose template has no place for them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tokenrig.chat_format.argument_types import kind_of
from tokenrig.chat_format.tool_formats.syntax import (
    Envelope,
    Filler,
    Key,
    Kind,
    Name,
    Pattern,
    Syntax,
    Tagged,
    Value,
)


def write_calls(syntax: Syntax, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """Each call is a name and its arguments."""
    written = (
        _markup(syntax.head, name, index=index)
        + _body(syntax.body, name, arguments)
        + _markup(syntax.tail)
        for index, (name, arguments) in enumerate(calls)
    )
    return _markup(syntax.open) + _markup(syntax.between).join(written) + _markup(syntax.close)


def _markup(pattern: Pattern, name: str = "", *, index: int = 0, kind: str = "") -> str:
    text = ""
    for piece in pattern:
        match piece:
            case Key(escaped=True):
                text += name.replace("&", "&amp;").replace('"', "&quot;")
            case Name() | Key():
                text += name
            case Kind():
                text += piece.string if kind == "string" else piece.other or kind
            case Filler():
                text += piece.usual.format(index=index, number=index + 1)
            case _:
                text += piece
    return text


def _body(body: Envelope | Value | Tagged, name: str, arguments: Mapping[str, Any]) -> str:
    match body:
        case Envelope():
            return _json({"name": name, body.key: arguments})
        case Tagged():
            pad = "\n" * body.padded
            return "".join(
                f"{_markup(body.key, key, kind=kind_of(value))}{pad}"
                f"{value if isinstance(value, str) else _json(value)}{pad}{body.end}"
                for key, value in arguments.items()
            )
        case Value(style="python"):
            return f"({', '.join(f'{key}={_python(v)}' for key, v in arguments.items())})"
        case Value(quote=str(quote)):
            return _bare(arguments, quote)
    return _json(arguments)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: object) -> str:
    """`repr` would escape the marks that keep a typed special token from being one."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_json(k)}: {_python(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    return _json(value) if isinstance(value, str) else repr(value)


def _bare(value: object, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_bare(v, quote)}" for key, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(_bare(item, quote) for item in value)}]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else _json(value)
