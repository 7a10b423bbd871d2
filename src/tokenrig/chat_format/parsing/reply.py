"""Turns the text that a model writes into events: content, reasoning and tool calls.

Every engine feeds its text to `ReplyParser`, which does no I/O and gives the same result however
the text is split.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.parsing.calls import CallReader
from tokenrig.chat_format.parsing.event_builder import EventBuilder
from tokenrig.chat_format.parsing.text_stream import MarkerSet, TextStream, Waits, marker_set
from tokenrig.chat_format.stop_strings import StopStrings
from tokenrig.chat_format.tool_formats.syntax import Format, Syntax, Thought, markers_in
from tokenrig.core.events import Event, Finish, FinishReason, Text


class ReplyParser:
    """Parses one choice, and never raises. With no `expected`, all of the text is content.

    Stop strings are matched in the content alone, so they can't break a call.
    """

    def __init__(self, choice: int, expected: Expected | None, stops: Sequence[str] = ()) -> None:
        self._choice = choice
        self._stops = StopStrings(stops)
        self._markup = None if expected is None else _MarkupReader(choice, expected, self._stops)
        # Whether the text so far ends inside reasoning.
        self.thinking = self._markup is not None and self._markup.thinking
        # Whether a stop string has ended the reply. Later text is ignored.
        self.stopped = False

    def feed(self, text: str) -> list[Event]:
        """Returns the events that are now certain.

        Text that may be the start of a marker or a stop string is held back.
        """
        if self.stopped:
            return []
        events: list[Event]
        if (markup := self._markup) is None:
            text = self._stops.feed(text)
            events = [Text(self._choice, text)] if text else []
        else:
            markup.source.feed(text)
            next(markup.steps)
            events, self.thinking = markup.out.take(), markup.thinking
        self.stopped = self._stops.matched is not None
        return events

    def end(self, reason: FinishReason, stop_reason: str | None = None) -> list[Event]:
        """Returns the events that were held back, followed by `Finish`.

        Any `reason` but "stop" means that the reply was cut off. `stop_reason` is a stop string
        that the model's server matched itself.
        """
        events: list[Event]
        if (markup := self._markup) is None:
            held = self._stops.flush()
            events = [Text(self._choice, held)] if held else []
        else:
            markup.source.end(cut=reason != "stop")
            next(markup.steps, None)
            markup.out.end_text()
            events, self.thinking = markup.out.take(), markup.thinking
        self.stopped = self._stops.matched is not None
        if self.stopped or reason == "stop":
            reason = "tool_calls" if markup and markup.out.called else "stop"
        return [*events, Finish(self._choice, reason, self._stops.matched or stop_reason)]


class _MarkupReader:
    """Reads `source` into `out`. `steps` is a generator that pauses whenever it needs more text."""

    def __init__(self, choice: int, expected: Expected, stops: StopStrings) -> None:
        self.source = TextStream()
        self.out = EventBuilder(choice, expected, stops)
        self.thinking = False
        self._calls = CallReader(self.source, expected, self.out)
        self._expected = expected
        self._openers = self._openers_now()
        self.steps = self._read(expected.opened)
        next(self.steps)

    def _openers_now(self) -> "_Openers":
        e = self._expected
        return _openers(e.format, e.calls, bool(e.tools), e.json, self._calls.missing_closers)

    def _read(self, opened: Thought | None) -> Waits[None]:
        source, out = self.source, self.out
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
                # Blank lines after markup are part of it, unless they separate two texts.
                if not (marked and source.exhausted):
                    out.text(space.rpartition("\n")[2] if marked and not out.has_text else space)
                if not (yield from self._text()):
                    return
            marked = True

    def _text(self) -> Waits[bool]:
        """Reads content up to and including the next markup. False if the reply ends first."""
        source, out, openers = self.source, self.out, self._openers
        while True:
            out.text(source.take(max(1, source.settled - source.place)))
            if not (yield from source.until(openers.in_text, out.text)):
                return False
            if (yield from self._markup(openers.later)):
                return True

    def _markup(self, markers: MarkerSet) -> Waits[bool]:
        source, missing_closers = self.source, self._calls.missing_closers
        start = source.hold()
        yield from source.spaces()
        marker = yield from source.sees(markers)
        if marker in self._openers.calls:
            at = source.place
            for syntax in self._openers.calls[marker]:
                if (yield from self._calls.read(syntax)):
                    if self._calls.missing_closers != missing_closers:
                        self._openers = self._openers_now()
                    return True
                source.back_to(at)
        elif marker is not None:
            source.release()
            source.take(len(marker))
            if thought := self._openers.thoughts.get(marker):
                yield from self._thought(thought)
            elif marker in missing_closers:
                self._calls.missing_closers -= {marker}
                self._openers = self._openers_now()
            return True
        source.back_to(start)
        source.release()
        return False

    def _thought(self, thought: Thought) -> Waits[None]:
        source = self.source
        self.thinking = True
        self.out.end_text()
        yield from source.spaces()
        closes = (thought.close, *thought.other_closes)
        ends = marker_set(*(gap + close for close in closes for gap in ("", "\n", "\n\n")))
        if end := (yield from source.until(ends, self.out.reasoning)):
            source.take(len(end))
            self.thinking = False


class _Openers(NamedTuple):
    calls: dict[str, list[Syntax]]
    thoughts: dict[str, Thought]
    # The markers that are recognised before a section has any text.
    first: MarkerSet
    # The markers that are recognised after text.
    later: MarkerSet
    # The markers of `later`, both alone and with the newlines that precede a call.
    in_text: MarkerSet


@functools.cache
def _openers(
    format: Format, reads_calls: bool, offered: bool, json: bool, missing_closers: frozenset[str]
) -> _Openers:
    calls: dict[str, list[Syntax]] = {}
    later = [*format.framing, *(thought.open for thought in format.thoughts if thought.anywhere)]
    later += sorted(missing_closers)
    led = [f"\n{marker}" for marker in sorted(missing_closers)]
    for syntax in readable_calls(format) if reads_calls else ():
        calls.setdefault(syntax.trigger, []).append(syntax)
        if syntax.trigger == "{" and offered and not (json or syntax.first):
            # The whole reply may also be a JSON list of such calls.
            calls.setdefault("[", []).append(syntax)
        # Without tool names to check against, a JSON example in an answer would be mistaken for a
        # call.
        if not (syntax.first or (syntax.unmarked and not offered)):
            later.append(syntax.trigger)
            led += [gap + syntax.trigger for gap in ("\n", "\n\n") if syntax.lead]
    thoughts = {thought.open: thought for thought in format.thoughts}
    # A model that was told not to think may begin with the closing marker.
    first = (*later, *calls, *thoughts, *(thought.close for thought in format.thoughts))
    if json:
        later, led = list(filter(None, (format.answer[1], format.closing))), []
    return _Openers(
        calls, thoughts, marker_set(*first), marker_set(*later), marker_set(*later, *led)
    )


def readable_calls(format: Format) -> list[Syntax]:
    """The format's call syntaxes, plus those that can be recognised without their `open`."""
    alone = [replace(s, open=()) for s in format.calls if s.open and any(markers_in(s.head))]
    # Longer markers are tried first, since the first word of a marker could pass for a name.
    return sorted([*format.calls, *alone], key=lambda s: -len("".join(markers_in(s.head))))
