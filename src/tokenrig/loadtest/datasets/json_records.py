"""JSON lines, arrays and indented objects, read alike and a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenrig.loadtest.datasets.columns import Layout, plain
from tokenrig.loadtest.datasets.conversations import is_message
from tokenrig.loadtest.datasets.findings import (
    TOO_DEEP,
    Flaw,
    Notes,
    Record,
    listed,
    most_row_bytes,
    too_large,
)

_BLOCK = 2**18
_GAP = re.compile(r"[\s,]*")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "prompts", "questions", "requests"}


def _constant(name: str) -> None:
    """Python writes a missing value as NaN, which JSON doesn't have."""
    if name != "NaN":
        raise ValueError(name)


DECODER = json.JSONDecoder(parse_constant=_constant)


def json_records(pieces: Iterator[str], notes: Notes) -> Iterator[Record]:
    scanner = _Scanner(pieces)
    while opening := scanner.peek():
        if opening == "[":
            yield from _array(scanner)
            continue
        place = f"line {scanner.line}"
        value = scanner.value()
        if key := _wrapper(value):
            if others := [name for name in value if name != key]:
                notes.of_file(f"the rows under '{key}' were read, and not {listed(others)}")
            yield from ((f"row {n} of '{key}'", row) for n, row in enumerate(value[key], 1))
        else:
            yield place, value


def _wrapper(value: Any) -> str | None:
    """The key of the rows in an object like {"data": [...]}."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if isinstance(inner, list) and plain(key) in _WRAPPERS:
                beside = Layout.of(tuple(name for name in value if name != key))
                return None if beside.prompts or beside.times else str(key)
    return None


def _array(scanner: "_Scanner") -> Iterator[Record]:
    start = f"line {scanner.line}"
    scanner.skip()
    messages: list[Any] = []
    count = 0
    while (opening := scanner.peek()) != "]":
        if not opening:
            raise Flaw("the array that starts here never ends. Is the file cut short?", start)
        place = f"line {scanner.line}, row {count + 1}"
        value = scanner.value()
        if messages or (not count and is_message(value)):
            messages.append(value)
        else:
            count += 1
            yield place, value
    scanner.skip()
    if messages:
        yield start, messages
    elif count and scanner.peek():
        raise Flaw(
            "more follows an array of rows. Make it one array, "
            'or write each conversation as {"turns": [...]}.',
            f"line {scanner.line}",
        )


class _Scanner:
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is no space or comma; empty at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error before the last line isn't for want of text.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > most_row_bytes():
                        raise Flaw(too_large(), f"line {self.line}") from None
                    if self._fill():
                        continue
                raise self._broken(error) from None
            except RecursionError:
                raise Flaw(TOO_DEEP, f"line {self.line}") from None
            except ValueError:
                problem = "a number is infinite or too long. Replace it."
                raise Flaw(problem, f"line {self.line}") from None
            self._move(end)
            return value

    def _broken(self, error: json.JSONDecodeError) -> Flaw:
        line = self.line + self._text.count("\n", self._at, error.pos)
        spot = f"column {error.colno}" if line == self.line else f"line {line}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if self._text.startswith("\n", error.pos):
            cause = "The line ends inside a string"
        return Flaw(
            f"the row is not valid JSON ({cause[0].lower()}{cause[1:]} at {spot}). "
            "Mend or remove it.",
            f"line {self.line}",
        )

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        """Doubles what is held, so that a long row isn't parsed over and over."""
        parts = [self._text[self._at :]]
        wanted = max(_BLOCK, len(parts[0]))
        for piece in self._pieces:
            parts.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1
