"""Parses numbers as spreadsheets write them, with any decimal mark and thousands separator."""

import re
from typing import Any

from tokenrig.loadtest.datasets.findings import DatasetError, shown

_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_SPACED = re.compile(r"(?<=\d)[ \xa0\u202f'’](?=\d{3}(?!\d))")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，－", "0123456789.,-")
# The pattern of a number for each decimal mark.
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _MISSING)


class Numerals:
    """Parses numbers, and learns a file's decimal mark from those that are unambiguous."""

    def __init__(self) -> None:
        self._delimiter: str | None = None
        self._mark: str | None = None

    @property
    def in_table(self) -> bool:
        return self._delimiter is not None

    def start_file(self, delimiter: str | None) -> None:
        """The decimal mark carries over to the next file if it has the same delimiter."""
        if delimiter != self._delimiter:
            self._delimiter, self._mark = delimiter, None

    def parse(self, key: str, value: Any, *, whole: bool = False) -> float | None:
        """Returns None if the value is not a number."""
        if isinstance(value, str):
            value = self._from_text(key, value.strip(), whole)
        sound = type(value) in (int, float) and abs(value) < 2**63
        return value if sound else None

    def real(self, key: str, value: Any) -> float:
        number = self.parse(key, value)
        if number is None:
            raise DatasetError(
                f"{key!r} is {shown(value)}. Make it a number, or rename the column."
            )
        return number

    def whole(self, key: str, value: Any) -> int:
        number = self.parse(key, value, whole=True)
        if number is None or number != int(number):
            raise DatasetError(
                f"{key!r} is {shown(value)}. Make it a whole number, or rename the column."
            )
        return int(number)

    def _from_text(self, key: str, text: str, whole: bool) -> float | None:
        if len(text) > 64:
            return None
        if text.isdecimal():
            return int(text)
        text = _SPACED.sub("", text if text.isascii() else text.translate(_FULL_WIDTH))
        if either := _EITHER.fullmatch(text):
            mark = self._mark or self._usual_mark(key, text, either[1], whole)
        else:
            mark = next((mark for mark, form in _FORMS.items() if form.fullmatch(text)), "")
            if not mark:
                return None
            if mark in text:
                self._mark = mark
        return float(text.replace("," if mark == "." else ".", "").replace(",", "."))

    def _usual_mark(self, key: str, text: str, separator: str, whole: bool) -> str:
        # Excel separates cells with semicolons in countries where the decimal mark is a comma.
        if self._delimiter != ";" and separator == ("," if whole else "."):
            return "."
        thousands, fraction = text.replace(separator, ""), text.replace(",", ".")
        raise DatasetError(
            f"{key!r} is {text}, where {separator!r} may mark thousands or decimals. "
            f"Write {thousands} or {f'{float(fraction):g}' if whole else fraction + '0'}."
        )
