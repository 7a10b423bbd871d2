"""Parses a model's text, whole or in pieces, into what a client would end up with."""

import json
from itertools import pairwise
from typing import NamedTuple

from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.core.events import Finish, ToolCallStart
from tokenrig.core.reply import Reply


class Parsed(NamedTuple):
    text: str = ""
    # Each a name, and its arguments as text.
    calls: tuple = ()
    reasoning: str = ""
    reason: str = "stop"

    @property
    def values(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse_pieces(expected, pieces, *, reason="stop", stops=()):
    parser = ReplyParser(0, expected, stops)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.end(reason)
    assert all(e.text for e in events if not isinstance(e, ToolCallStart | Finish))
    reply = Reply(1)
    reply.add(events)
    (choice,) = reply.choices
    calls = choice.tool_calls
    assert len({call.id for call in calls}) == len(calls)
    assert all(call.arguments for call in calls)
    named = tuple((call.name, call.arguments) for call in calls)
    return Parsed(choice.text, named, choice.reasoning, choice.finish.reason)


def parse(expected, text, *, cuts=(), **options):
    """Also feeds it a character at a time, and split at `cuts`. All must give the same."""
    whole = parse_pieces(expected, [text], **options)
    assert parse_pieces(expected, text, **options) == whole
    places = sorted({0, len(text), *(cut % (len(text) + 1) for cut in cuts)})
    assert parse_pieces(expected, [text[a:b] for a, b in pairwise(places)], **options) == whole
    return whole
