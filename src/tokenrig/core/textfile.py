"""Reads small text files in the encodings that editors use, and formats JSON for people."""

import codecs
import json
from pathlib import Path
from typing import Any

import msgspec

from tokenrig.core.errors import InvalidInput


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InvalidInput(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}. Mend or replace it.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise InvalidInput(f"{path} must hold a JSON object. Mend or replace it.")
    return value


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value).decode(), indent=2) + "\n"
