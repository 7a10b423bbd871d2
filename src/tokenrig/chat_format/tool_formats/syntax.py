"""The terms in which a format is described. Its parser, writer and grammar all follow from them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

# What every format can hold as a tool's name. OpenAI allows less.
NAME_CHARACTER = r"[\w./-]"
LONGEST_NAME = 128


@dataclass(frozen=True)
class Name:
    """The tool's name. It is complete at the first of the characters `ends`."""

    ends: str


@dataclass(frozen=True)
class Key:
    """An argument's name, up to the next marker."""

    # Whether & and " are written as in XML.
    escaped: bool = False


@dataclass(frozen=True)
class Kind:
    """A word that says whether the value is raw text. Without `other`, JSON's name of its type."""

    string: str
    other: str | None = None


@dataclass(frozen=True)
class Filler:
    """Markup that varies and tells nothing, up to the next marker."""

    # Python and Rust must read it alike.
    regex: str
    # What we write, with the call's place counted from 0 or 1 as {index} or {number}.
    usual: str = ""


# A string is a marker, or if it is all whitespace a gap: models vary there, so any is read.
Piece = str | Name | Key | Kind | Filler
Pattern = tuple[Piece, ...]


@dataclass(frozen=True)
class Envelope:
    """One object that holds the name, and the arguments under `key`."""

    key: str = "arguments"


@dataclass(frozen=True)
class Value:
    """The arguments as one value: a JSON object, Python's (a=1), or {a:1} with raw strings."""

    style: Literal["json", "python", "bare"] = "json"
    # What a raw string stands between.
    quote: str | None = None

    @property
    def opener(self) -> str:
        return "(" if self.style == "python" else "{"


@dataclass(frozen=True)
class Tagged:
    """Each argument as `key`, its value and `end`. Strings are raw, and other values JSON."""

    key: Pattern
    end: str
    # Whether a newline at each end of a value is markup.
    padded: bool = False
    # What stands around a JSON object that may take the place of all the arguments.
    whole: tuple[str, str] | None = None


@dataclass(frozen=True)
class Syntax:
    """Calls are written: open, head body tail, between, head body tail, close."""

    head: Pattern
    body: Envelope | Value | Tagged
    tail: Pattern = ()
    open: Pattern = ()
    between: Pattern = ()
    close: Pattern = ()
    # The newlines that separate text from the first call.
    lead: str = ""
    # Whether it counts only where no text comes before it in its section.
    first: bool = False
    # If the model's header is the call's id: the id, of {name} and the {filler} after it.
    id: str | None = None

    @property
    def trigger(self) -> str:
        return next(markers_in(self.open + self.head), "{")

    @property
    def unmarked(self) -> bool:
        """Whether it begins as ordinary text might."""
        return len(self.trigger) == 1


@dataclass(frozen=True)
class Thought:
    """The markers around a model's reasoning."""

    open: str
    close: str
    # Whether it may open after text. If not, its markers are ordinary text there.
    anywhere: bool = False
    # What else ends it, where a prompt that we can't see may have opened another version's.
    other_closes: tuple[str, ...] = ()


THINK = Thought("<think>", "</think>")


@dataclass(frozen=True)
class Format:
    """How one version of a family of models writes calls, reasoning and visible text."""

    name: str
    # The first is the one that we write, and that a forced call takes.
    calls: tuple[Syntax, ...]
    thoughts: tuple[Thought, ...] = (THINK,)
    # What stands before and after the visible text, and between two sections of a reply.
    answer: tuple[str, str] = ("", "")
    next_section: str = ""
    # What stands around text that calls follow, if that is a section of its own.
    aside: tuple[str, str] | None = None
    # What comes last in a reply, before its end token.
    closing: str = ""
    # Tokens that end a reply, though a model's files may not say so.
    ends: tuple[str, ...] = ()
    # Other markers that are no part of the text.
    ignored: tuple[str, ...] = ()
    # Whether its models make several calls in one reply.
    parallel: bool = True
    # Whether its templates take only call ids of nine letters and digits.
    short_ids: bool = False

    @functools.cached_property
    def framing(self) -> tuple[str, ...]:
        """Markers that are dropped wherever they stand in the text."""
        given = (*self.answer, self.next_section, self.closing, *self.ends, *self.ignored)
        return tuple(dict.fromkeys(filter(None, given)))

    @functools.cached_property
    def markers(self) -> frozenset[str]:
        """A special token that is part of one of these must be decoded, not dropped."""
        found = {*self.framing, *(text for t in self.thoughts for text in (t.open, t.close))}
        for syntax in self.calls:
            body = syntax.body
            pattern = syntax.open + syntax.head + syntax.tail + syntax.between + syntax.close
            if isinstance(body, Tagged):
                pattern += (*body.key, body.end, *(body.whole or ()))
            elif isinstance(body, Value) and body.quote:
                found.add(body.quote)
            found.update(markers_in(pattern))
            found.update(p.regex.replace("\\", "") for p in pattern if isinstance(p, Filler))
        return frozenset(found)


def markers_in(pattern: Pattern) -> Iterator[str]:
    return (piece for piece in pattern if isinstance(piece, str) and not piece.isspace())
