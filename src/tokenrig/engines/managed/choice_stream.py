"""Turns a program's chunks for one choice into the events that a local engine would give."""

import re
from typing import NamedTuple

import msgspec

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.core.events import (
    IMPOSSIBLE,
    Event,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    TokenLogprob,
    Usage,
)

_STOPPED = re.compile(rb'"finish_reason": ?"stop"')
_BY_STRING = re.compile(rb'"stop_reason": ?"')


class TextParsing(NamedTuple):
    """How the program's text is parsed, when tokenrig parses it."""

    expected: Expected
    # Special tokens that are removed from the text first.
    strays: re.Pattern[str]
    # Whether all of the reasoning is in that text.
    counts_reasoning: bool


class _Counts(msgspec.Struct):
    cache_n: int | None = None
    predicted_n: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    timings: _Counts | None = None
    usage: _Counts | None = None


class ChoiceStream:
    """The end token is not counted here and has no logprobs, unless the prompt is echoed."""

    def __init__(
        self,
        index: int,
        stops: tuple[str, ...],
        prompt_tokens: int,
        parsing: TextParsing | None,
        *,
        echo: bool = False,
    ) -> None:
        self._echo = echo
        self._index = index
        self._parsing = parsing
        self._parser = ReplyParser(index, parsing.expected if parsing else None, stops)
        self._prompt_tokens = prompt_tokens
        # Tokens that have released no text yet. The last may be the end token.
        self._held: list[Event] = []
        self._by_end_token = False
        # The tokens so far, and those of them that were reasoning. None once that can't be known.
        self._tokens = 0
        self._reasoned = 0 if parsing and parsing.counts_reasoning else None
        # Set when it has finished.
        self.usage: Usage | None = None

    def take(self, chunk: bytes, given: list[Event]) -> list[Event]:
        events, self._held = self._held, []
        for event in given:
            if isinstance(event, Usage):
                self._count(event)
            elif isinstance(event, Finish):
                self._by_end_token = event.reason != "length" and event.stop_reason is None
                events += self._parser.end(
                    event.reason, None if self._parsing else event.stop_reason
                )
            elif isinstance(event, Text) and not event.refusal:
                events += self._read(event.text, chunk)
                if self._parser.stopped:
                    self.usage = Usage(self._prompt_tokens, *_counts(chunk), None, self._reasoned)
                    return events + self._parser.end("stop")
            elif isinstance(event, Logprobs):
                chosen, *top = map(_finite, (event.chosen, *event.top))
                events.append(Logprobs(self._index, chosen, tuple(top), event.offset))
            else:
                events.append(msgspec.structs.replace(event, choice=self._index))
        if self._echo:
            return events
        tokens = [place for place, event in enumerate(events) if isinstance(event, Logprobs)]
        if tokens and _STOPPED.search(chunk) and not _BY_STRING.search(chunk):
            del events[tokens[-1]]
        elif tokens and all(isinstance(event, Logprobs) for event in given):
            self._held.append(events.pop())
        return events

    def _read(self, text: str, chunk: bytes) -> list[Event]:
        if self._parsing is None:
            return self._parser.feed(text)
        parser, text = self._parser, self._parsing.strays.sub("", text)
        before, events = parser.thinking, parser.feed(text)
        if self._reasoned is not None:
            states = {before, parser.thinking}
            states |= {True for event in events if isinstance(event, Reasoning)}
            self._count_reasoning(_counts(chunk)[0], states)
        return events

    def _count_reasoning(self, tokens: int | None, states: set[bool]) -> None:
        """A chunk may hold several tokens, and doesn't tell at which the reasoning ended."""
        if tokens is None or (len(states) > 1 and tokens - self._tokens > 1):
            self._reasoned = None
        elif self._reasoned is not None:
            self._reasoned += (tokens - self._tokens) * (True in states)
            self._tokens = tokens

    def _count(self, usage: Usage) -> None:
        written, reasoned = usage.output_tokens, usage.reasoning_tokens
        if self._by_end_token and written and not self._echo:
            written -= 1
        if self._parser.thinking:
            self._count_reasoning(written, {True})
        if self._parsing is not None and self._parsing.counts_reasoning:
            reasoned = self._reasoned
        # vLLM leaves a count of no cached tokens out.
        self.usage = Usage(usage.input_tokens, written, usage.cached_tokens or 0, None, reasoned)


def _counts(chunk: bytes) -> tuple[int | None, int | None]:
    """The tokens written so far, and those of the prompt that were cached."""
    try:
        given = msgspec.json.decode(chunk, type=_Chunk)
    except ValueError:
        return None, None
    if given.timings is not None:
        return given.timings.predicted_n, given.timings.cache_n
    return (given.usage or _Counts()).completion_tokens, None


def _finite(token: TokenLogprob) -> TokenLogprob:
    """For an impossible token, llama-server sends the lowest float."""
    return TokenLogprob(token.piece, IMPOSSIBLE) if token.logprob < IMPOSSIBLE else token
