"""Reads JSON a value at a time, so that a file of any size needs the memory of one row."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenrig.loadtest.datasets.findings import TOO_DEEP, Flaw, most_row_bytes, too_large
from tokenrig.loadtest.datasets.literals import DECODER

_BLOCK = 2**18
_GAP = re.compile(r"[\s,]*")
_COMMENT = re.compile(r"[ \t]*(?:#|//|```)")
_LONGEST_NUMBER = 64


def _without_comments(pieces: Iterator[str]) -> Iterator[str]:
    """Blanks lines that are comments or Markdown's fences. No line of JSON can start like these."""
    starts_line = True
    for piece in pieces:
        yield "\n" if starts_line and _COMMENT.match(piece) else piece
        starts_line = piece.endswith("\n")


class TooLong(Flaw):
    """The scanner is still at the value's start, so its parts can be read one by one."""


class Scanner:
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = _without_comments(pieces)
        self._text = ""
        self._at = 0
        self.line = 1
        self._last_start = (0, 1)

    def peek(self) -> str:
        """The next character that is no space or comma; empty at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[None]:
        """Stops before each item of the array that comes next, for the caller to read it."""
        return self._parts("]", "array")

    def members(self) -> Iterator[str]:
        """Gives each key of the object that comes next, for the caller to read its value."""
        for _ in self._parts("}", "object"):
            key = self.value()
            if not isinstance(key, str) or self.peek() != ":":
                problem = "it is not valid JSON (expecting a name in double quotes and ':')."
                raise Flaw(f"{problem} Mend it.", f"line {self.line}")
            self._at += 1
            self.peek()
            yield key

    def _parts(self, closing: str, what: str) -> Iterator[None]:
        start = f"line {self.line}"
        self._at += 1
        while (opening := self.peek()) != closing:
            if not opening:
                raise Flaw(f"the {what} that starts here never ends. Is the file cut short?", start)
            yield
        self._at += 1

    def back(self) -> None:
        """Undoes `value`, if nothing else has been called since."""
        self._at, self.line = self._last_start

    def value(self) -> Any:
        # A number that the end of a piece cuts in two would be read as two.
        if len(self._text) - self._at < _LONGEST_NUMBER:
            self._fill()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error before the last line isn't for want of text.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > most_row_bytes():
                        raise TooLong(too_large(), f"line {self.line}") from None
                    if self._fill():
                        continue
                raise self._broken(error) from None
            except RecursionError:
                raise Flaw(TOO_DEEP, f"line {self.line}") from None
            except ValueError:
                problem = "a number is infinite or too long. Replace it."
                raise Flaw(problem, f"line {self.line}") from None
            self._last_start = (self._at, self.line)
            self._move(end)
            return value

    def _broken(self, error: json.JSONDecodeError) -> Flaw:
        line = self.line + self._text.count("\n", self._at, error.pos)
        spot = f"column {error.colno}" if line == self.line else f"line {line}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if self._text.startswith("\n", error.pos):
            cause = "The line ends inside a string"
        elif self._text.startswith(("}", "]"), error.pos):
            trailing = self._text[self._at : error.pos].rstrip().endswith(",")
            cause = "A comma comes before the closing bracket" if trailing else cause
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
