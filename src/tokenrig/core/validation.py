"""Turns msgspec's complaints into messages for people."""

import difflib
import re
from collections.abc import Iterable

import msgspec

_PLACE = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")


def locate(error: msgspec.ValidationError) -> tuple[str, str]:
    """The path of the offending value (empty for the whole document), and what is wrong."""
    text = str(error)
    place = _PLACE.search(text)
    path, problem = (place[1], text[: place.start()]) if place else ("", text)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return ".".join(filter(None, (path, missing[1]))), "a value is required"
    return path, problem[0].lower() + problem[1:]


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or all of them when none is near."""
    words = list(known)
    if near := difflib.get_close_matches(word, words, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Use one of: {', '.join(words)}."
