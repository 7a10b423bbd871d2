"""Detects the tool format of a chat template, by having it render a call and parsing that."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenrig.chat_format.expected_reply import expect
from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.chat_format.template import CallStyle, ChatTemplate, tool_variables
from tokenrig.chat_format.tool_formats.syntax import Envelope, Format, Syntax, Value, markers_in
from tokenrig.core.events import Text, ToolCallArguments, ToolCallStart
from tokenrig.core.requests import Generation, Message, Tool, ToolCall

_PROPERTIES = {
    "word": {"type": "string", "description": "A word."},
    "count": {"type": "integer", "description": "A count."},
}
TOOL = Tool(
    "probe_tool", "A probe.", {"type": "object", "properties": _PROPERTIES, "required": ["word"]}
)
_ARGUMENTS = {"count": 2, "word": "two words"}
CALL = ToolCall("probe0001", TOOL.name, json.dumps(_ARGUMENTS))
QUESTION = Message("user", "probe question")
LOOP = (
    Message("assistant", "", tool_calls=(CALL,)),
    Message("tool", "probe result", tool_call_id=CALL.id),
)
OFFER = tool_variables([TOOL])
_STYLES = tuple(CallStyle(text, content) for text in (True, False) for content in ("", None))
# A template that only lists tools may still give its family away.
_LIST_MARKERS = {"<|tool_list_start|>": "<|tool_call_start|>"}


class Written(NamedTuple):
    format: Format
    style: CallStyle


def by_writing(template: ChatTemplate, versions: Sequence[Format]) -> Written | None:
    """The version that reads the template's call back exactly, with the least left over."""
    prompt = template.probe([QUESTION], OFFER) or ""
    found: list[tuple[tuple[int, bool, int], Written]] = []
    for style in _STYLES:
        as_text = style.arguments_as_text
        for version in versions:
            call = CALL
            if pattern := version.calls[0].id:
                header = pattern.format(name=CALL.name, filler=":0")
                call = ToolCall(header, CALL.name, CALL.arguments)
            turn = [QUESTION, Message("assistant", "", tool_calls=(call,))]
            text = template.probe(turn, OFFER, open_reply=False, style=style) or ""
            # Text that is passed through keeps the model's own spacing, and so its cache.
            if as_text and not (CALL.arguments in text and _takes_json(version.calls[0])):
                continue
            for start in _reply_starts(prompt, text):
                if (rest := _left_over(version, text[:start], text[start:])) is not None:
                    found.append(((rest, not as_text, len(text)), Written(version, style)))
    return min(found, key=lambda one: one[0])[1] if found else None


def writes_calls(template: ChatTemplate) -> bool:
    """In any format at all."""
    turn = [QUESTION, LOOP[0]]
    texts = (template.probe(turn, OFFER, open_reply=False, style=style) for style in _STYLES)
    return any("two words" in text for text in texts if text)


def by_markers(text: str, tokens: Collection[str], versions: Sequence[Format]) -> Format | None:
    """The version that `text` shows most of, or else the one whose markers are among `tokens`."""
    text += "".join(implied for marker, implied in _LIST_MARKERS.items() if marker in text)
    for evidence in (text, tokens):
        shown = [
            version
            for version in versions
            if not (syntax := version.calls[0]).unmarked
            and all(marker in evidence for marker in _opening(syntax) if len(marker) > 1)
        ]
        if shown:
            return max(shown, key=lambda version: len("".join(_opening(version.calls[0]))))
    return None


def framed_as(format: Format, own: Format) -> Format:
    """The calls of `format`, in a reply that has the sections and end tokens of the model's own."""
    return replace(
        own,
        name=format.name,
        calls=format.calls,
        thoughts=tuple(dict.fromkeys(own.thoughts + format.thoughts)),
        ignored=own.ignored + format.framing,
        parallel=format.parallel,
        short_ids=format.short_ids,
    )


def _opening(syntax: Syntax) -> list[str]:
    key = getattr(syntax.body, "key", ())
    return list(markers_in(syntax.open + syntax.head + (key if isinstance(key, tuple) else ())))


def _takes_json(syntax: Syntax) -> bool:
    return isinstance(syntax.body, Envelope) or syntax.body == Value()


def _reply_starts(prompt: str, text: str) -> Iterator[int]:
    """The offsets in `text` at which the assistant's reply may begin.

    One is where it first differs from `prompt`. Each marker before that is another, since a prompt
    may open a section that a past turn omits.
    """
    shared = _shared(prompt, text)
    asked = text.rfind(QUESTION.content)
    if asked < 0 or TOOL.name not in text[asked:]:
        return
    if shared < asked:
        # The last turn of a prompt may hold what the same turn lacks once it is answered.
        tail = prompt[prompt.rfind(QUESTION.content) :]
        shared = asked + _shared(tail, text[asked:])
    yield shared
    yield from (found.start() for found in re.compile(r"[<\[]").finditer(text, asked, shared))


def _shared(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _left_over(version: Format, prompt: str, reply: str) -> int | None:
    """How much text follows the call. None unless the reply begins with exactly that call."""
    parser = ReplyParser(0, expect(version, Generation((), tools=(TOOL,)), prompt))
    names, arguments, rest = [], "", 0
    for event in parser.feed(reply) + parser.end("stop"):
        if isinstance(event, ToolCallStart):
            names.append(event.name)
        elif isinstance(event, ToolCallArguments):
            arguments += event.text
        elif isinstance(event, Text) and event.text.strip():
            if not names:
                return None
            rest += len("".join(event.text.split()))
    try:
        return rest if names == [TOOL.name] and json.loads(arguments) == _ARGUMENTS else None
    except ValueError:
        return None
