"""Parses lists and objects in a cell: JSON, or the Python and numpy reprs that pandas saves."""

import ast
import json
import re
from typing import Any

_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_TOKEN = re.compile(
    rf"""(?:[\s,)]|array\(|dtype=(?:\w+|'[<>|]\w+')|np\.\w+\()*+(?:
        (?P<text>'(?:[^'\\\n]++|{_ESCAPE})*+'|"(?:[^"\\\n]++|{_ESCAPE})*+")
        |(?P<number>-?\d++(?:\.\d*+)?(?:e[+-]?\d+)?)
        |(?P<word>None|True|False|nan)
        |(?P<mark>[][{{}}:])
        |\Z
    )""",
    re.VERBOSE,
)
_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false"}


def _constant(name: str) -> None:
    """Reads NaN, which Python writes for a missing value, as None. JSON itself has no NaN."""
    if name != "NaN":
        raise ValueError(name)


DECODER = json.JSONDecoder(parse_constant=_constant)


def read_literal(text: str) -> Any:
    """Raises `ValueError` if the text is neither JSON nor such a repr."""
    try:
        try:
            return DECODER.decode(text.strip())
        except ValueError:
            return DECODER.decode(_as_json(text))
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None


def _as_json(text: str) -> str:
    """Converts a Python or numpy repr to JSON.

    numpy puts no commas between items, so `ast.literal_eval` would read ['a' 'b'] as ['ab'].
    """
    parts: list[str] = []
    at = 0
    while token := _TOKEN.match(text, at):
        if not token.lastgroup:
            return "".join(parts)
        part, at = token[token.lastgroup], token.end()
        if parts and parts[-1] not in ("[", "{", ":") and part not in ("]", "}", ":"):
            parts.append(",")
        if token.lastgroup == "text":
            part = json.dumps(ast.literal_eval(part) if "\\" in part else part[1:-1])
        parts.append(_WORDS.get(part) or part.removesuffix("."))
    raise ValueError("It is not what Python prints.")
