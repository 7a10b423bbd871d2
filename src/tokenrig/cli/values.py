"""Option values as people type them. No message repeats a value that may hold a key."""

import json
import re
from typing import Any

from tokenrig.core.errors import InvalidInput

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = r"(\d+(?:\.\d+)?|\.\d+) *(ms|s|m|h) *"


def read_duration(option: str, text: str) -> float:
    """In seconds, which is also what a bare number means."""
    typed = text.strip().lower()
    if re.fullmatch(r"[\d.]+", typed):
        typed += "s"
    if not re.fullmatch(f"(?:{_SPAN})+", typed):
        raise InvalidInput(f"{option} '{text}' is not a time. Write 500ms, 30s, 10m or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, typed))


def read_levels(option: str, text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"0|[1-9]\d{0,17}", part) for part in parts):
        raise InvalidInput(f"{option} '{text}' is not a list of whole numbers, such as 1,8,32.")
    return tuple(map(int, parts))


def read_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise InvalidInput("A --header has no colon. Write it as 'Name: value'.")
    return name.strip(), value.strip()


def read_extra(text: str | None) -> dict[str, Any]:
    remedy = """Give an object in quotes, such as '{"top_p": 0.9}'."""
    try:
        value = json.loads("{}" if text is None else text)
        # Python reads NaN and lone surrogates, which can't be sent.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--extra is not valid JSON: {error}. {remedy}") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"--extra is not a JSON object. {remedy}")
    return value
