"""Converts request fields from a table's text to the types that the API expects."""

import contextlib
from typing import Any

from tokenrig.loadtest.datasets.columns import FIELDS
from tokenrig.loadtest.datasets.findings import DatasetError, shown
from tokenrig.loadtest.datasets.literals import read_literal
from tokenrig.loadtest.datasets.numerals import Numerals, is_missing

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def field_value(key: str, field: str, value: Any, numerals: Numerals) -> Any:
    """The converted value, or None if the field should not be sent."""
    kind = FIELDS[field]
    if kind is str:
        return _text_or_json(key, value) if isinstance(value, str) else value
    if is_missing(value):
        return None
    if kind is float:
        return numerals.real(key, value)
    if kind is int:
        return numerals.whole(key, value)
    if kind is bool:
        if isinstance(value, str) and value.strip().lower() not in _TRUTHS:
            raise DatasetError(f"{key!r} is {shown(value)}. Make it true or false.")
        return _TRUTHS[value.strip().lower()] if isinstance(value, str) else value
    # Some servers refuse an empty list of tools.
    return unpacked(key, value, kind) or None


def _text_or_json(key: str, text: str) -> Any:
    if text.startswith(('["', '{"')):
        return unpacked(key, text, list if text[0] == "[" else dict)
    if text.startswith(("['", "{'")):
        with contextlib.suppress(ValueError):
            return read_literal(text)
    return text or None


def unpacked(key: str, value: Any, kind: type) -> Any:
    """Returns a list or an object, parsing it first if the cell holds it as text."""
    what = "list" if kind is list else "object"
    if isinstance(value, str):
        try:
            value = read_literal(value)
        except ValueError:
            raise DatasetError(
                f"{key!r} is not valid JSON: {shown(value)}. "
                f"Write a JSON {what}, with double quotes."
            ) from None
    if not isinstance(value, kind):
        raise DatasetError(f"{key!r} is {shown(value)}. Make it a JSON {what}.")
    return value
