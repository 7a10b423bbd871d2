"""Renders tools, calls and results in the form that a chat template expects.

That form is found by rendering example conversations.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from tokenrig.chat_format.detection import CALL, OFFER, QUESTION
from tokenrig.chat_format.template import CallStyle, ChatTemplate
from tokenrig.chat_format.tool_formats.syntax import Format, markers_in
from tokenrig.chat_format.tool_history import Exchange, exchanges
from tokenrig.chat_format.tool_prompt import calls_as_text, results_as_text
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Message, ToolCall

# Where to put the text that accompanies tool calls: in the same message, in a turn before it, or
# spliced into the rendered prompt, if the template has no place for it.
_Words = Literal["beside", "before", "spliced"]
# A lone surrogate, which no valid text contains. Two of them around a number mark a call before
# which text is to be spliced.
_SPLICE = "\udffe"
_LONGEST_HEAD = 64
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def _places_for_words(format: Format) -> tuple[_Words, ...]:
    """Returns the places to try for the text that accompanies calls, best first.

    Spliced text goes where the model wrote it, so the next prompt extends the model's reply.
    """
    if format.aside:
        return ("spliced",)
    # Splicing can't work if a call's header is its id, since the name then comes too late, or if a
    # call has no marker, since it must then stand alone.
    apart = format.calls[0].unmarked or format.calls[0].id
    return ("beside", "before" if apart else "spliced")


class TemplateToolHistory:
    def __init__(self, template: ChatTemplate, format: Format, style: CallStyle | None) -> None:
        """`style` is None if the template can't render calls. They are then written as text."""
        self._template = template
        self._format = format
        self._style = style
        self._words: _Words = "beside"
        self._parallel = self._takes_results = True
        self._short_ids = format.short_ids
        if not self._keeps(calls=1):
            self._short_ids = True
            if not self._keeps(calls=1):
                self._style = None
                self._takes_results = self._keeps(calls=1)
        if self._style is not None:
            self._parallel = self._keeps(calls=2)
            for words in _places_for_words(format):
                self._words = words
                if self._keeps(calls=1, words="probe words"):
                    break

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        shaped: list[Message] = []
        spliced: dict[str, str] = {}
        numbers = itertools.count()
        for exchange in exchanges(messages):
            for message, results in self._turns(self._with_ids(exchange, numbers)):
                if message.tool_calls and message.content and self._words != "beside":
                    if self._words == "before":
                        shaped.append(Message("assistant", message.content))
                    else:
                        number = str(len(spliced))
                        spliced[number] = message.content
                        first, *others = message.tool_calls
                        first = replace(first, name=f"{_SPLICE}{number}{_SPLICE}{first.name}")
                        message = replace(message, tool_calls=(first, *others))
                    message = replace(message, content="")
                shaped += [message, *results]
        text = self._template.render(shaped, options, style=self._style or CallStyle())
        pieces = text.split(_SPLICE)
        for place in range(1, len(pieces), 2):
            # A template may write the name again, above the result.
            if words := spliced.pop(pieces[place], ""):
                pieces[place - 1] = self._before_call(pieces[place - 1], words)
        return "".join(pieces[::2])

    def _before_call(self, text: str, words: str) -> str:
        """Inserts `words` before a call's opening marker. `text` ends where its name begins."""
        format = self._format
        syntax = format.calls[0]
        if format.aside:
            markers, words = [format.next_section], format.next_section + words.join(format.aside)
        else:
            # R1's templates write the outer marker only once in a conversation.
            markers, words = [syntax.trigger, *markers_in(syntax.head)], words + syntax.lead
        near = max(0, len(text) - _LONGEST_HEAD)
        at = next((at for marker in markers if (at := text.rfind(marker, near)) >= 0), len(text))
        return text[:at] + words + text[at:]

    def _turns(self, exchange: Exchange) -> Iterator[Exchange]:
        message, results = exchange
        if self._style is None:
            if results and not self._takes_results:
                results = (results_as_text(results, self._format),)
            yield Exchange(calls_as_text(message, self._format), results)
        elif self._parallel or not message.tool_calls:
            yield exchange
        else:
            waiting = list(reversed(results))
            for call in message.tool_calls:
                answered = bool(waiting) and waiting[-1].tool_call_id == call.id
                turn = replace(message, tool_calls=(call,))
                yield Exchange(turn, (waiting.pop(),) if answered else ())
                message = Message("assistant", "", message.name)

    def _with_ids(self, exchange: Exchange, numbers: Iterator[int]) -> Exchange:
        message, results = exchange
        if not message.tool_calls:
            return exchange
        calls = tuple(replace(c, id=self._id(c, next(numbers))) for c in message.tool_calls)
        ids: dict[str | None, list[str]] = {}
        for old, new in zip(reversed(message.tool_calls), reversed(calls), strict=True):
            ids.setdefault(old.id, []).append(new.id)
        results = tuple(replace(r, tool_call_id=ids[r.tool_call_id].pop()) for r in results)
        return Exchange(replace(message, tool_calls=calls), results)

    def _id(self, call: ToolCall, number: int) -> str:
        """Returns a call's id for the template.

        It is the same in every request of a conversation, so that the prefix stays cached.
        """
        if pattern := self._format.calls[0].id:
            stem = pattern.format(name=call.name, filler=":")
            own = re.fullmatch(f"{re.escape(stem)}[0-9]+", call.id)
            return call.id if own else f"{stem}{number}"
        if self._short_ids and not _SHORT_ID.fullmatch(call.id):
            return hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]
        return call.id

    def _keeps(self, *, calls: int, words: str = "") -> bool:
        """Whether the template renders a whole tool exchange, both as the last turn and earlier.

        `words` must come before the results. After them, they would close the turn that the model
        has to continue.
        """
        made = [
            ToolCall(f"call_of_a_probe_{n}", CALL.name, f'{{"word": "probe value {n}"}}')
            for n in range(calls)
        ]
        results = [Message("tool", f"probe result {c.id}", tool_call_id=c.id) for c in made]
        turn = Message("assistant", words, reasoning_content="Hm.", tool_calls=tuple(made))
        loop = [QUESTION, turn, *results]
        wanted = [words, *(r.content for r in results), *(f"probe value {n}" for n in range(calls))]
        try:
            texts = [
                self.render(messages, OFFER)
                for messages in (loop, [*loop, Message("assistant", "Done."), QUESTION])
            ]
        except InvalidInput:
            return False
        shown = all(piece in text for text in texts for piece in wanted)
        return shown and texts[0].find(words) < texts[0].find(results[0].content)
