"""Parses option values as people type them. No error quotes a value that may hold an API key."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenrig.core.errors import InvalidInput

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d+(?:\.\d+)?|\.\d+"
_SPAN = rf"({_NUMBER}) *(ms|s|m|h) *"
_WHOLE = r"0|[1-9]\d{0,17}"


def read_duration(option: str, text: str | float) -> float:
    """Returns seconds. A number without a unit means seconds too."""
    if not isinstance(text, str):
        return text
    typed = text.strip().lower()
    if re.fullmatch(r"[\d.]+", typed):
        typed += "s"
    if not re.fullmatch(f"(?:{_SPAN})+", typed):
        raise InvalidInput(f"{option} '{text}' is not a time. Write 500ms, 30s, 10m or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, typed))


def read_size(option: str, text: str | int) -> int:
    """Returns bytes. A GB is 1,000 MB, and a GiB is 1,024 MiB."""
    if not isinstance(text, str):
        return text
    found = re.fullmatch(rf" *({_NUMBER}) *(?:([kmgt])(i?)b?|b)? *", text.lower()[:40])
    if found is None or not float(found[1]):
        raise InvalidInput(f"{option} '{text}' is not a size. Write 512MiB, 16GiB or 20GB.")
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    return max(1, int(float(found[1]) * (1024 if found[3] else 1000) ** power))


def shown_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 10 * 2**30 else f"{count / 2**20:,.0f} MiB"


def read_duration_range(
    option: str, text: str | float | tuple[str | float, str | float]
) -> tuple[float, float]:
    if isinstance(text, str) and "-" in text[1:]:
        least, _, most = text.partition("-")
        # In 100-500ms, both are milliseconds.
        unit = re.search(r"[a-z]*$", most.strip().lower())
        least += unit[0] if unit and re.fullmatch(_NUMBER, least.strip()) else ""
        text = least, most
    first, last = text if isinstance(text, tuple) else (text, text)
    seconds = read_duration(option, first), read_duration(option, last)
    _check_order(option, *seconds)
    return seconds


def read_range(option: str, text: str | int | tuple[int, int]) -> tuple[int, int]:
    if isinstance(text, str):
        found = re.fullmatch(rf" *({_WHOLE}) *(?:- *({_WHOLE}) *)?", text)
        if found is None:
            raise InvalidInput(f"{option} '{text}' is not a number or a range, such as 100-500.")
        text = int(found[1]), int(found[2] or found[1])
    elif isinstance(text, int):
        text = text, text
    _check_order(option, *text)
    return text


def read_levels(option: str, text: str | int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, _listed(option, text, _WHOLE, "whole numbers, such as 1,8,32")))


def read_rates(option: str, text: str | float | Sequence[float]) -> tuple[float, ...]:
    return tuple(map(float, _listed(option, text, _NUMBER, "numbers, such as 0.5,5,10")))


def read_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise InvalidInput("A --header has no colon. Write it as 'Name: value'.")
    return name.strip(), value.strip()


def read_extra(given: str | dict[str, Any] | None) -> dict[str, Any]:
    remedy = """Give an object in quotes, such as '{"top_p": 0.9}'."""
    try:
        value = json.loads(given) if isinstance(given, str) else given or {}
        # Python reads NaN and lone surrogates, which can't be sent.
        value = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"--extra is not valid JSON: {error}. {remedy}") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"--extra is not a JSON object. {remedy}")
    return value


def typed_path(text: str) -> Path:
    """Expands a leading ~. An unknown ~user is left as it is, as in a shell."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        return Path(text)


def _listed(
    option: str, given: str | float | Sequence[float], shape: str, kind: str
) -> Sequence[str | float]:
    if isinstance(given, int | float):
        return [given]
    if not isinstance(given, str):
        if not given:
            raise InvalidInput(f"{option} is empty. Give {kind}.")
        return given
    parts = [part.strip() for part in given.split(",")]
    if not all(re.fullmatch(shape, part) for part in parts):
        raise InvalidInput(f"{option} '{given}' is not a list of {kind}.")
    return parts


def _check_order(option: str, least: float, most: float) -> None:
    if least > most:
        raise InvalidInput(f"{option} is a range that runs backwards. Give the smaller end first.")
