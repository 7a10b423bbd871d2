"""Keeps special tokens that a caller typed as text, though the program tokenizes the prompt.

No tokenizer is loaded here, and vLLM can't be told to tokenize a text as plain. So a character is
put inside each typed token, which is then no token to the program:

- In a prompt that is rendered here it is a *separator*, whose own tokens are taken out again.
- The programs' chat routes take no tokens. There it is an invisible *joiner*, which the model gets.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from tokenrig.chat_format.prompt import ChatFormat
from tokenrig.chat_format.special_token_escape import SpecialTokenEscaper
from tokenrig.chat_format.special_token_marks import MARK, Markers, PartialMarkers
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Conversation, Generation, Message

# The last plane for private use. No vocabulary joins these characters to their neighbours.
_SEPARATORS = range(0x10FFFD, 0xFFFFF, -1)
_JOINERS = (*range(0x2060, 0x2065), *range(0x206A, 0x2070))
# Tokenizers split where a word ends, so a separator there changes none of the other tokens.
_THROUGH_LAST_WORD = re.compile(r".*[^\W_](?=.)(?![^\W_])", re.S)
_TEXT_PARTS = ("text", "refusal")


class AddedTokens(NamedTuple):
    """The texts that a vocabulary matches whole."""

    every: Collection[str]
    special: set[str]


class Rendered(NamedTuple):
    text: str
    # The character in `text` that is no part of the prompt. Empty if no token was typed.
    separator: str = ""


class SpecialTokens:
    def __init__(self, chat_format: ChatFormat, added: AddedTokens) -> None:
        self._chat_format = chat_format
        self._added = added
        self._escaper = SpecialTokenEscaper(chat_format, added.every, added.special)

    def render(self, request: Generation, chat: Conversation) -> Rendered:
        text = self._escaper.render(request, chat)
        if MARK not in text:
            return Rendered(text)
        markers = self._escaper.markers_for(request, chat)
        parts, separator = markers.split(text), _unused(_SEPARATORS, text)
        parts[::2] = _separated(parts[::2], markers, separator)
        return Rendered("".join(parts), separator)

    def for_chat_route(self, request: Generation, chat: Conversation) -> tuple[Generation, str]:
        """The request with a joiner in each typed token, and that joiner if any was typed."""
        escaper = self._thorough if self._forms_token(request, chat) else self._escaper
        marked = escaper.chat(chat)
        messages = tuple(
            replace(message, parts=_marked_parts(given, escaper))
            for message, given in zip(marked.messages, chat.messages, strict=True)
        )
        sent = escaper.request(request)
        tools = (
            replace(tool, strict=given.strict)
            for tool, given in zip(sent.tools, request.tools, strict=True)
        )
        sent = replace(sent, prompts=(replace(marked, messages=messages),), tools=tuple(tools))
        text = "".join(_strings(sent))
        if MARK not in text:
            return sent, ""
        joiner = _unused(_JOINERS, text)
        return _with_joiner(sent, joiner), joiner

    def _forms_token(self, request: Generation, chat: Conversation) -> bool:
        """Whether the template makes a token of a text that held none, as by deleting from it."""
        escaper = self._escaper
        try:
            safe = escaper.render(request, chat)
            usual = self._chat_format.render(escaper.request(request), escaper.chat(chat))
        except InvalidInput:
            # The program's Jinja may take what ours doesn't.
            return False
        markers = escaper.markers_for(request, chat)
        return markers.found_in(safe) != markers.found_in(usual)

    @functools.cached_property
    def _thorough(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(
            self._chat_format, *self._added, markers=lambda texts: PartialMarkers(texts, ())
        )


def without_separators(tokens: Sequence[int], separator: Sequence[int]) -> list[int]:
    """`separator` is the tokens of that character."""
    if not separator:
        raise InvalidInput(
            "These messages hold one of the model's special tokens, and its tokenizer offers no "
            "way to keep that as text. Take it out.",
            param="messages",
        )
    kept: list[int] = []
    wanted = list(separator)
    for token in tokens:
        kept.append(token)
        if token == wanted[-1] and kept[-len(wanted) :] == wanted:
            del kept[-len(wanted) :]
    return kept


def _marked_parts(message: Message, escaper: SpecialTokenEscaper) -> tuple[dict[str, Any], ...]:
    """Texts in a row become one, since a template would join the halves of a token."""
    parts: list[dict[str, Any]] = []
    for is_text, row in itertools.groupby(message.parts, lambda part: part["type"] in _TEXT_PARTS):
        if is_text:
            alone = Message(message.role, "".join(part[part["type"]] for part in row))
            (marked,) = escaper.chat(Conversation((alone,))).messages
            parts.append({"type": "text", "text": marked.content})
        else:
            parts += row
    return tuple(parts)


def _separated(runs: Iterable[str], markers: Markers, separator: str) -> list[str]:
    """Puts the separator inside every marker in these texts, overlapping ones too."""
    cuts = {t: word.end() if (word := _THROUGH_LAST_WORD.match(t)) else 1 for t in markers.texts}
    lengths = sorted(set(map(len, cuts)))

    def separate(run: str) -> str:
        places = set()
        for after in itertools.accumulate(map(len, markers.escape(run).split(MARK)[:-1])):
            # A mark follows a marker's first character. Of markers that begin alike, a cut in
            # the shortest is a cut in all.
            tried = (run[after - 1 : after - 1 + length] for length in lengths)
            places.add(after - 1 + next((cuts[text] for text in tried if text in cuts), 1))
        edges = itertools.pairwise([0, *sorted(places), len(run)])
        return separator.join(run[start:end] for start, end in edges)

    return list(map(separate, runs))


def _unused(codes: Iterable[int], text: str) -> str:
    used = set(text)
    for character in map(chr, codes):
        if character not in used:
            return character
    raise InvalidInput(
        "These messages hold one of the model's special tokens, and also every invisible "
        "character by which it could be kept as text. Take the token or those characters out.",
        param="messages",
    )


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, msgspec.Struct):
        value = asdict(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return itertools.chain.from_iterable(map(_strings, value))
    return [value] if isinstance(value, str) else []


def _with_joiner(value: Any, joiner: str) -> Any:
    if isinstance(value, msgspec.Struct):
        return replace(value, **_with_joiner(asdict(value), joiner))
    if isinstance(value, dict):
        return {_with_joiner(k, joiner): _with_joiner(v, joiner) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_with_joiner(item, joiner) for item in value)
    return value.replace(MARK, joiner) if isinstance(value, str) else value
