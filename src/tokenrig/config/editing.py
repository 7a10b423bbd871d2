"""Changes one model's settings in a configuration file, and leaves the rest as it was typed."""

import codecs
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Table

from tokenrig.config.file import parse_settings
from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_text

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def model_text(name: str, table: Mapping[str, Any]) -> str:
    return tomlkit.dumps({"models": {name: table}})


def edited(path: Path, name: str, changes: Mapping[str, Any], removals: Collection[str]) -> bytes:
    """Returns the file's new content, after checking that it loads. The file need not exist."""
    before = read_text(path) if path.exists() else ""
    parse_settings(before, path)
    wanted = tomllib.loads(before)
    table = wanted.setdefault("models", {}).setdefault(name, {})
    is_new = not table
    table |= tomllib.loads(tomlkit.dumps(changes))
    for key in removals:
        table.pop(key, None)
    try:
        after = (
            _added(before, name, changes) if is_new else _changed(before, name, changes, removals)
        )
        faithful = tomllib.loads(after) == wanted
    except (TOMLKitError, ValueError):
        faithful = False
    if not faithful:
        raise InvalidInput(
            f"{path} is laid out in a way that can't be edited safely. Give each model a table of "
            "its own, under a [models.NAME] heading."
        )
    parse_settings(after, path)
    return _saved_like(path.read_bytes() if path.exists() else b"", after)


def _added(text: str, name: str, table: Mapping[str, Any]) -> str:
    gap = "\n" * (2 - len(text[-2:]) + len(text[-2:].rstrip("\n"))) if text else ""
    return text + gap + model_text(name, table)


def _changed(text: str, name: str, changes: Mapping[str, Any], removals: Collection[str]) -> str:
    document = tomlkit.parse(text if text.endswith("\n") else text + "\n")
    table: Any = document["models"][name]
    # Comments at a table's end are about the next one, and must stay beside it.
    tail: list[Any] = []
    while isinstance(table, Table) and table.value.body and table.value.body[-1][0] is None:
        tail.insert(0, table.value.body.pop())
    for key, value in changes.items():
        if isinstance(value, dict):
            value = _inline(value)
        if table.get(key) != value:
            table[key] = value
    for key in removals:
        if key in table:
            trivia = getattr(table.item(key) if isinstance(table, Table) else None, "trivia", None)
            del table[key]
            if trivia and trivia.comment:
                table.add(tomlkit.comment(f"{key} (removed): {trivia.comment.lstrip('# ')}"))
    if tail:
        table.value.body.extend(tail)
    return tomlkit.dumps(document)


def _inline(values: Mapping[str, Any]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def _saved_like(original: bytes, text: str) -> bytes:
    """Encodes `text` as the original was encoded.

    Existing lines keep their line endings, and new lines get that of the first line.
    """
    mark = next((mark for mark in _MARKS if original.startswith(mark)), b"")
    encoding = _MARKS.get(mark, "utf-8")
    lines = re.findall(r"([^\r\n]*)(\r\n|\r|\n)", original[len(mark) :].decode(encoding))
    endings, usual = dict(lines[::-1]), lines[0][1] if lines else "\n"
    *whole, last = text.split("\n")
    restored = "".join(line + endings.get(line, usual) for line in whole) + last
    return mark + restored.encode(encoding)
