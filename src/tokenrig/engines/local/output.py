"""Turns one choice's tokens into events, and decides when the choice is over."""

import codecs

from tokenrig.core.events import Event, Finish, FinishReason, Logprobs, Text, TokenLogprob
from tokenrig.core.requests import Generation
from tokenrig.dialects.stops import StopStrings
from tokenrig.engines.local.backend import Logits
from tokenrig.engines.local.sampling import logprobs
from tokenrig.models.codec import TokenCodec

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Output:
    def __init__(
        self, choice: int, request: Generation, codec: TokenCodec, *, limit: int, new_text: bool
    ) -> None:
        """With `new_text`, the reply doesn't continue the prompt's text, as in a chat."""
        self._choice = choice
        self._codec = codec
        self._top_logprobs = request.top_logprobs
        self._end_ids = frozenset() if request.ignore_eos else codec.end_ids
        self._stops = StopStrings(request.stop)
        self._utf8 = _Utf8Decoder(errors="replace")
        self._drops_space = new_text and codec.prefixes_space
        self._characters = 0
        self.limit = limit
        # The end token is not counted: it is not part of the reply, and has no logprobs entry.
        self.count = 0
        self.finished = False

    def add(self, token: int, logits: Logits) -> list[Event]:
        if token in self._end_ids:
            return self._end("stop", "")
        self.count += 1
        events: list[Event] = []
        if self._top_logprobs is not None:
            chosen, *top = (
                TokenLogprob(self._codec.piece(token), value)
                for token, value in logprobs(logits, token, self._top_logprobs)
            )
            events.append(Logprobs(self._choice, chosen, tuple(top), self._characters))
        text = self._utf8.decode(self._codec.visible_piece(token))
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        self._characters += len(text)
        text = self._stops.feed(text)
        if self._stops.matched is not None or self.count >= self.limit:
            events += self._end("length", text)
        elif text:
            events.append(Text(self._choice, text))
        return events

    def _end(self, reason: FinishReason, text: str) -> list[Event]:
        # The bytes of a character that was cut off are dropped, not shown as U+FFFD.
        self.finished = True
        text += self._stops.flush()
        stop = self._stops.matched
        finish = Finish(self._choice, reason if stop is None else "stop", stop)
        return [Text(self._choice, text), finish] if text else [finish]
