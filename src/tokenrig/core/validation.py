"""Validates values, and turns msgspec's errors into readable messages."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from tokenrig.core.errors import InvalidInput

T = TypeVar("T")

_PLACE = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")


def locate(error: msgspec.ValidationError) -> tuple[str, str]:
    """The path of the offending value (empty for the whole document), and what is wrong."""
    text = str(error)
    place = _PLACE.search(text)
    path, problem = (place[1], text[: place.start()]) if place else ("", text)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return ".".join(filter(None, (path, missing[1]))), "a value is required"
    return path, problem[0].lower() + problem[1:]


def shaped(document: object, shape: type[T], path: Path) -> T:
    """Converts a document, which was read from the JSON file at `path`, to the type `shape`."""
    try:
        return msgspec.convert(document, shape, str_keys=True)
    except msgspec.ValidationError as error:
        cause = ": ".join(filter(None, locate(error)))
        raise InvalidInput(f"{path}: {cause}. Mend or replace it.") from None


def check_numbers(value: object, param: str) -> None:
    """Refuses integers beyond 64 bits, which MessagePack can't carry to a worker."""
    try:
        msgspec.msgpack.encode(value)
    except OverflowError:
        raise InvalidInput(
            f"'{param}' holds a number beyond 64 bits. Use a smaller one.", param=param
        ) from None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or all of them when none is near."""
    words = list(known)
    if near := difflib.get_close_matches(word, words, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Use one of: {', '.join(words)}."
