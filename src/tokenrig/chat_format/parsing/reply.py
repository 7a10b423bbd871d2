"""One choice's text, split into content, reasoning and calls."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.parsing.calls import Calls
from tokenrig.chat_format.parsing.event_builder import EventBuilder
from tokenrig.chat_format.parsing.text_stream import Needles, TextStream, Waits, needles
from tokenrig.chat_format.tool_formats.syntax import Format, Syntax, Thought, markers_in
from tokenrig.core.events import Event, Finish, FinishReason


class ReplyParser:
    """It never raises. Stop strings count in the content alone, so they can't break a call."""

    def __init__(self, choice: int, expected: Expected, stops: Sequence[str] = ()) -> None:
        self._choice = choice
        self._source = TextStream()
        self._out = EventBuilder(choice, expected, stops)
        self._calls = Calls(self._source, expected, self._out)
        self._expected = expected
        self._openers = self._openers_now()
        # Whether the text so far ends inside reasoning.
        self.thinking = False
        self._reader = self._read(expected.opened)
        next(self._reader)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the reply. Later text is ignored."""
        return self._out.stop is not None

    def feed(self, text: str) -> list[Event]:
        self._source.feed(text)
        next(self._reader)
        return self._out.take()

    def end(self, reason: FinishReason) -> list[Event]:
        """What was held back, then `Finish`. Any reason but "stop" means that it was cut off."""
        self._source.end(cut=reason != "stop")
        next(self._reader, None)
        out = self._out
        out.end_text()
        if self.stopped or reason == "stop":
            reason = "tool_calls" if out.called else "stop"
        return [*out.take(), Finish(self._choice, reason, out.stop)]

    def _openers_now(self) -> "_Openers":
        e = self._expected
        return _openers(e.format, e.calls, bool(e.tools), e.json, self._calls.owed)

    def _read(self, opened: Thought | None) -> Waits[None]:
        source, out = self._source, self._out
        if opened is not None:
            self.thinking = True
            # Some servers put the prompt's marker back, and some models repeat it.
            yield from source.spaces()
            yield from source.takes(opened.open)
            yield from self._thought(opened)
        marked = opened is not None
        while True:
            space = yield from source.spaces()
            if not (yield from self._markup(self._openers.first)):
                # Blank lines after markup are part of it, unless they part two texts.
                if not (marked and source.exhausted):
                    out.text(space.rpartition("\n")[2] if marked and not out.has_text else space)
                if not (yield from self._text()):
                    return
            marked = True

    def _text(self) -> Waits[bool]:
        """From what proved not to be markup, to the end of what is. False at the reply's end."""
        source, out, openers = self._source, self._out, self._openers
        while True:
            out.text(source.take(max(1, source.settled - source.place)))
            if not (yield from source.until(openers.in_text, out.text)):
                return False
            if (yield from self._markup(openers.later)):
                return True

    def _markup(self, markers: Needles) -> Waits[bool]:
        source, owed = self._source, self._calls.owed
        start = source.hold()
        yield from source.spaces()
        marker = yield from source.sees(markers)
        if marker in self._openers.calls:
            at = source.place
            for syntax in self._openers.calls[marker]:
                if (yield from self._calls.read(syntax)):
                    if self._calls.owed != owed:
                        self._openers = self._openers_now()
                    return True
                source.back_to(at)
        elif marker is not None:
            source.release()
            source.take(len(marker))
            if thought := self._openers.thoughts.get(marker):
                yield from self._thought(thought)
            elif marker in owed:
                self._calls.owed -= {marker}
                self._openers = self._openers_now()
            return True
        source.back_to(start)
        source.release()
        return False

    def _thought(self, thought: Thought) -> Waits[None]:
        source = self._source
        self.thinking = True
        self._out.end_text()
        yield from source.spaces()
        closes = (thought.close, *thought.other_closes)
        ends = needles(*(gap + close for close in closes for gap in ("", "\n", "\n\n")))
        if end := (yield from source.until(ends, self._out.reasoning)):
            source.take(len(end))
            self.thinking = False


class _Openers(NamedTuple):
    calls: dict[str, list[Syntax]]
    thoughts: dict[str, Thought]
    # Those that count where a section has no text yet, and after text.
    first: Needles
    later: Needles
    # The later ones, also with the newlines that lead a call.
    in_text: Needles


@functools.cache
def _openers(
    format: Format, reads_calls: bool, offered: bool, json: bool, owed: frozenset[str]
) -> _Openers:
    calls: dict[str, list[Syntax]] = {}
    later = [*format.framing, *(thought.open for thought in format.thoughts if thought.anywhere)]
    later += sorted(owed)
    led = [f"\n{marker}" for marker in sorted(owed)]
    for syntax in readable_calls(format) if reads_calls else ():
        calls.setdefault(syntax.trigger, []).append(syntax)
        if syntax.trigger == "{" and offered and not (json or syntax.first):
            # A reply that is a list of such calls.
            calls.setdefault("[", []).append(syntax)
        # With no names to check, a JSON example in an answer would pass for a call.
        if not (syntax.first or (syntax.unmarked and not offered)):
            later.append(syntax.trigger)
            led += [gap + syntax.trigger for gap in ("\n", "\n\n") if syntax.lead]
    thoughts = {thought.open: thought for thought in format.thoughts}
    # A model that was told not to think may begin with the closing marker.
    first = (*later, *calls, *thoughts, *(thought.close for thought in format.thoughts))
    if json:
        later, led = list(filter(None, (format.answer[1], format.closing))), []
    return _Openers(calls, thoughts, needles(*first), needles(*later), needles(*later, *led))


def readable_calls(format: Format) -> list[Syntax]:
    """A call with a marker of its own is found even if the one before it, or `open`, was not."""
    alone = [replace(s, open=()) for s in format.calls if s.open and any(markers_in(s.head))]
    # A marker says more than a name, which might be its first word.
    return sorted([*format.calls, *alone], key=lambda s: -len("".join(markers_in(s.head))))
