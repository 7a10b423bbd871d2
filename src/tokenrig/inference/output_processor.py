"""Turns one choice's tokens into events, and decides when the choice is over."""

import codecs
from itertools import accumulate

from tokenrig.backends.backend import Logits
from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.core.events import Event, FinishReason, Logprobs, Text, TokenLogprob
from tokenrig.core.requests import Generation, Prompt, RawText
from tokenrig.inference.prompt_logprobs import Scores
from tokenrig.inference.sampling import logprobs
from tokenrig.models.tokenizer import PromptTokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Echo:
    """The events that repeat a prompt at the start of its reply."""

    def __init__(
        self, prompt: Prompt, tokens: list[int], top: int | None, tokenizer: PromptTokenizer
    ) -> None:
        self._tokens, self._tokenizer = tokens, tokenizer
        self.text = prompt.text if isinstance(prompt, RawText) else tokenizer.decode(tokens)
        self.scores = None if top is None else Scores(tokens, min(top, tokenizer.size))

    def events(self, choice: int) -> list[Event]:
        events: list[Event] = []
        if self.scores is not None:
            for scores, offset in zip(self.scores, self._offsets(), strict=True):
                events.append(scored(choice, scores, offset, self._tokenizer))
        return [*events, Text(choice, self.text)] if self.text else events

    def _offsets(self) -> list[int]:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts = [utf8.decode(self._tokenizer.piece(token)) for token in self._tokens]
        # The tokenizer may have put a start token, or a space, before the text.
        added = max(0, "".join(texts).rfind(self.text))
        starts = accumulate(map(len, texts[:-1]), initial=-added)
        return [min(max(0, start), len(self.text)) for start in starts]


def scored(
    choice: int, scores: list[tuple[int, float]], offset: int, tokenizer: PromptTokenizer
) -> Logprobs:
    """Builds a logprobs event. `scores` has the chosen token first, and then the top tokens."""
    chosen, *top = (TokenLogprob(tokenizer.piece(id), value) for id, value in scores)
    return Logprobs(choice, chosen, tuple(top), offset)


class OutputProcessor:
    def __init__(
        self,
        choice: int,
        request: Generation,
        tokenizer: PromptTokenizer,
        *,
        limit: int,
        new_text: bool,
        expected: Expected | None = None,
        echo: Echo | None = None,
    ) -> None:
        """With `new_text`, the reply doesn't continue the prompt's text, as in a chat."""
        self._choice = choice
        self._tokenizer = tokenizer
        self._top_logprobs = request.top_logprobs
        self._parser = ReplyParser(choice, expected, request.stop)
        # Whether the format's special tokens stay in the text. Parsers and grammars both need them.
        self._markup = expected is not None or request.constrains_content
        end_ids = tokenizer.reply_end_ids if self._markup else tokenizer.end_ids
        self._end_ids = frozenset() if request.ignore_eos else end_ids
        self._utf8 = _Utf8Decoder(errors="replace")
        self._drops_space = new_text and tokenizer.prefixes_space
        self._echo = echo
        self._characters = len(echo.text) if echo else 0
        self.limit = limit
        # The end token is not counted, because it is not part of the reply and has no logprobs
        # entry. With echo it is, since evaluation harnesses take the last entry for the generated
        # token.
        self.count = 0
        self.reasoning_count = None if expected is None else 0
        self.finished = False

    def add(self, token: int, logits: Logits | float, *, last: bool = False) -> list[Event]:
        """Returns the events for one token. With `last`, the reply is complete after it.

        An engine that has no logits passes the token's logprob in their place.
        """
        ends = token in self._end_ids
        if ends and self._echo is None:
            return self._end("stop")
        events = self._opening()
        self.count += 1
        if self._top_logprobs is not None:
            if isinstance(logits, float):
                scores = [(token, logits)]
            else:
                scores = logprobs(logits, token, self._top_logprobs)
            events.append(scored(self._choice, scores, self._characters, self._tokenizer))
        if ends:
            return events + self._end("stop")
        text = self._utf8.decode(self._tokenizer.visible_piece(token, self._markup))
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        self._characters += len(text)
        parser = self._parser
        was_thinking = parser.thinking
        events += parser.feed(text)
        if self.reasoning_count is not None and (was_thinking or parser.thinking):
            self.reasoning_count += 1
        if last or parser.stopped:
            events += self._end("stop")
        elif self.count >= self.limit:
            events += self._end("length")
        return events

    def would_end(self, token: int) -> bool:
        """Whether `token` would end the reply, as an end token or at the limit."""
        return token in self._end_ids or self.count + 1 >= self.limit

    def add_nothing(self) -> list[Event]:
        """Ends a reply whose token limit is 0."""
        return self._opening() + self._end("length")

    def _opening(self) -> list[Event]:
        return [] if self._echo is None or self.count else self._echo.events(self._choice)

    def _end(self, reason: FinishReason) -> list[Event]:
        # The bytes of a character that was cut off are dropped, not shown as U+FFFD.
        self.finished = True
        return self._parser.end(reason)
