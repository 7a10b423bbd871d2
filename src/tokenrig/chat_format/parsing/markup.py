"""Reads a format's patterns: markers, and the names and words between them."""

import functools
import re
from bisect import bisect_left
from collections.abc import Iterable

from tokenrig.chat_format.parsing.text_stream import TextStream, Waits, marker_set
from tokenrig.chat_format.tool_formats.syntax import (
    LONGEST_NAME,
    NAME_CHARACTER,
    Filler,
    Key,
    Kind,
    Name,
    Pattern,
    markers_in,
)

_IN_NAME = re.compile(NAME_CHARACTER).match
_LONGEST_WORD = 256

Words = dict[type[Key | Kind | Filler], str]


class Names:
    """The tool names that may be called. If there are none, any name is accepted."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)

    def read(self, source: TextStream, ends: str) -> Waits[str | None]:
        """Reads a name, and leaves the character that ends it unread.

        Returns None at the first character that rules out every name.
        """
        name = ""
        while _IN_NAME(character := (yield from source.peek())):
            name += source.take(1)
            if len(name) > LONGEST_NAME or not self._nearest(name).startswith(name):
                return None
        complete = name and character and character in ends
        return name if complete and self._nearest(name) == name else None

    def read_in(self, source: TextStream, head: Pattern) -> Waits[str | None]:
        """Reads a call's head up to the end of its name."""
        slot = head[place := name_place(head)]
        assert isinstance(slot, Name)
        if (yield from read_pattern(source, head[:place])) is None:
            return None
        yield from source.spaces()
        return (yield from self.read(source, slot.ends))

    def _nearest(self, name: str) -> str:
        if not self._names:
            return name
        return self._names[min(bisect_left(self._names, name), len(self._names) - 1)]


def name_place(head: Pattern) -> int:
    return next(place for place, piece in enumerate(head) if isinstance(piece, Name))


def read_pattern(source: TextStream, pattern: Pattern) -> Waits[Words | None]:
    """Reads a pattern, and returns the words in its slots, or None if the text doesn't match.

    The pattern must not contain a `Name`.
    """
    words: Words = {}
    for place, piece in enumerate(pattern):
        if isinstance(piece, Key | Kind | Filler):
            word = yield from _word(source, next(markers_in(pattern[place:])), piece)
            if word is None:
                return None
            words[type(piece)] = word
        elif isinstance(piece, str) and not piece.isspace():
            yield from source.spaces()
            if not (yield from source.takes(piece)):
                return None
    return words


def read_or_leave(source: TextStream, pattern: Pattern) -> Waits[Words | None]:
    """Reads a pattern inside a call.

    Text that doesn't match is left unread, unless the reply ends inside the markup.
    """
    start = source.hold()
    words = yield from read_pattern(source, pattern)
    if words is None:
        began = source.exhausted or any(map(source.ends_within, markers_in(pattern)))
        if not (began and (source.cut or all(isinstance(piece, str) for piece in pattern))):
            source.back_to(start)
    source.release()
    return words


def skip_closers(source: TextStream, pattern: Pattern) -> Waits[list[str]]:
    """Skips closing markers, and returns those that are missing. Models often leave some out."""
    missing = []
    for marker in markers_in(pattern):
        if (yield from read_or_leave(source, (marker,))) is None:
            missing.append(marker)
    return missing


def _word(source: TextStream, end: str, piece: Key | Kind | Filler) -> Waits[str | None]:
    word, ends = "", "\n{" if isinstance(piece, Filler) else "\n"
    while not (yield from source.sees(marker_set(end))):
        character = yield from source.peek()
        if not character or character in ends or len(word) == _LONGEST_WORD:
            return None
        # Fail early: if the reply were cut off later, all the text read as this word would be lost.
        if not _may_hold(piece, character):
            return None
        word += source.take(1)
    if isinstance(piece, Filler):
        return word.rstrip() if re.fullmatch(piece.regex, word.rstrip()) else None
    if isinstance(piece, Kind):
        # This word is never emitted, so it must not swallow a value whose markup is broken.
        return word if len(word) <= 8 else None
    if isinstance(piece, Key) and piece.escaped:
        return word.replace("&quot;", '"').replace("&amp;", "&")
    return word


def _may_hold(piece: Key | Kind | Filler, character: str) -> bool:
    if isinstance(piece, Filler):
        return bool(_alphabet(piece.regex).match(character))
    if isinstance(piece, Kind):
        return character.isascii() and character.isalpha()
    return not (piece.escaped and character == '"')


@functools.cache
def _alphabet(regex: str) -> re.Pattern[str]:
    """Matches whitespace, and at least every character that `regex` can match somewhere."""
    atoms = re.findall(r"\[(?:\\.|[^\]])+\]|\\.|.", regex)
    classes = (atom if len(atom) > 1 or atom == "." else re.escape(atom) for atom in atoms)
    return re.compile("|".join([r"\s", *classes]))
