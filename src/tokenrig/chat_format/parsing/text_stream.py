"""Lets a parser read streamed text as if all of it had already arrived.

Every reader is a generator that yields whenever it needs more text to decide. So no result can
depend on where the text was split.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACES = re.compile(r"[ \t\r\n]*")


class MarkerSet(NamedTuple):
    """Markers to look for. The earliest match wins, and the longest breaks a tie."""

    whole: re.Pattern[str]
    # Like `whole`, but also matches the start of a marker at the end of the text. The group is then
    # empty.
    growing: re.Pattern[str]


@functools.cache
def marker_set(*markers: str) -> MarkerSet:
    if not markers:
        return MarkerSet(*[re.compile("(?!)")] * 2)
    firsts = "".join({re.escape(marker[0]) for marker in markers})
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    begun = {re.escape(marker[:size]) for marker in markers for size in range(1, len(marker))}
    return MarkerSet(
        re.compile(f"(?=[{firsts}])({whole})"),
        re.compile(rf"(?=[{firsts}])(?:(?:{'|'.join(begun) or '(?!)'})\Z|({whole}))"),
    )


class TextStream:
    """Keeps only the text that is unread or held. Held text is copied only when rewinding."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        # The number of characters before `_text`. Positions count from the start of the reply.
        self._base = 0
        self._held_from: int | None = None
        self._trail: list[str] = []
        self._ended = False
        # Whether the text was cut off, as by the token limit.
        self.cut = False
        # If the attempt at a call fails, the text up to here is not searched again.
        self.settled = 0

    def feed(self, text: str) -> None:
        if self._held_from is not None:
            self._trail.append(self._text[max(self._held_from - self._base, 0) : self._at])
        self._base += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, *, cut: bool) -> None:
        self._ended, self.cut = True, cut

    @property
    def place(self) -> int:
        return self._base + self._at

    @property
    def exhausted(self) -> bool:
        return self._ended and self._at == len(self._text)

    def hold(self) -> int:
        """Returns the current position, and keeps the text from here on for `back_to`.

        The text is kept until `release` or the next `hold`.
        """
        self.release()
        self._held_from = self.place
        return self.place

    def release(self) -> None:
        self._held_from = None
        self._trail.clear()

    def back_to(self, place: int) -> None:
        if place < self._base:
            earlier = "".join(self._trail)
            self._trail.clear()
            self._text, self._base = earlier + self._text, self._base - len(earlier)
        self._at = place - self._base

    def take(self, count: int) -> str:
        """Consumes characters that a reader has already looked at."""
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        return text

    def peek(self) -> Waits[str]:
        """Returns the next character without consuming it, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def spaces(self) -> Waits[str]:
        pieces = []
        while True:
            found = _SPACES.match(self._text, self._at)
            assert found is not None
            pieces.append(self.take(len(found[0])))
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def sees(self, markers: MarkerSet) -> Waits[str | None]:
        """The marker that comes next, if one does. It is left unread."""
        while True:
            if self._at < len(self._text) or self._ended:
                found = markers[not self._ended].match(self._text, self._at)
                if found is None or found[1]:
                    return found[1] if found else None
            yield

    def takes(self, *markers: str) -> Waits[str | None]:
        marker = yield from self.sees(marker_set(*markers))
        return self.take(len(marker)) if marker else None

    def ends_within(self, marker: str) -> bool:
        """Reads the rest of the text, if that is only the start of `marker`."""
        rest = self._text[self._at : self._at + len(marker)]
        return self._ended and marker.startswith(rest) and bool(self.take(len(rest)))

    def until(self, markers: MarkerSet, sink: Sink) -> Waits[str | None]:
        """Streams the text before the next marker to `sink`. Returns the marker, left unread."""
        while True:
            found = markers[not self._ended].search(self._text, self._at)
            if text := self.take((found.start() if found else len(self._text)) - self._at):
                sink(text)
            if found and found[1]:
                return found[1]
            if self._ended:
                return None
            yield


def drop(text: str) -> None:
    """A sink that discards its text, for markup."""
