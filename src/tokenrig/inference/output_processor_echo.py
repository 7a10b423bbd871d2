"""A prompt as the events that an echoing reply begins with."""

import codecs
from itertools import accumulate

from tokenrig.core.events import Event, Logprobs, Text, TokenLogprob
from tokenrig.core.requests import Prompt, RawText
from tokenrig.inference.prompt_logprobs import Scores
from tokenrig.models.tokenizer import TokenCodec


class Echo:
    def __init__(
        self, prompt: Prompt, tokens: list[int], top: int | None, codec: TokenCodec
    ) -> None:
        self._tokens, self._codec = tokens, codec
        self.text = prompt.text if isinstance(prompt, RawText) else codec.decode(tokens)
        self.scores = None if top is None else Scores(tokens, min(top, codec.size))

    def events(self, choice: int) -> list[Event]:
        events: list[Event] = []
        if self.scores is not None:
            for scores, offset in zip(self.scores, self._offsets(), strict=True):
                events.append(scored(choice, scores, offset, self._codec))
        return [*events, Text(choice, self.text)] if self.text else events

    def _offsets(self) -> list[int]:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts = [utf8.decode(self._codec.piece(token)) for token in self._tokens]
        # The tokenizer may have put a start token, or a space, before the text.
        added = max(0, "".join(texts).rfind(self.text))
        starts = accumulate(map(len, texts[:-1]), initial=-added)
        return [min(max(0, start), len(self.text)) for start in starts]


def scored(
    choice: int, scores: list[tuple[int, float]], offset: int, codec: TokenCodec
) -> Logprobs:
    """`scores` has the token itself, and then the likeliest."""
    chosen, *top = (TokenLogprob(codec.piece(id), value) for id, value in scores)
    return Logprobs(choice, chosen, tuple(top), offset)
