"""What a reply of Responses or Messages says. The server's own encoders write it."""

from collections.abc import Iterator
from itertools import chain, count, repeat
from typing import Any

from tokenrig.core.events import Event, Text, Timings, Usage
from tokenrig.protocol.anthropic.reply import MessagesEncoder
from tokenrig.protocol.responses.encoder import ResponseEncoder
from tokenrig.protocol.responses.request import ResponseRequest
from tokenrig.simulator.replies import FINISH, NO_OPTIONS, WORD, Framing
from tokenrig.simulator.requests import MODEL, MessagesBody, ResponsesBody

_TOKEN: list[Event] = [Text(0, WORD)]


class _Responses(ResponseEncoder):
    def later_tokens(self, tokens: int, frame: Framing) -> Iterator[bytes]:
        """They differ only in their numbers. The encoder takes the text of all as one."""
        first, name = self._sent, b'"sequence_number":'
        head, _, tail = self.stream(_TOKEN).partition(b"%b%d" % (name, first))
        head += name
        self._sent = first + tokens
        return (frame(b"%b%d%b" % (head, number, tail)) for number in count(first))

    def catch_up(self, text: str) -> None:
        sent = self._sent
        self.stream([Text(0, text)])
        self._sent = sent


class _Messages(MessagesEncoder):
    def __init__(self, model: str, input_tokens: int) -> None:
        super().__init__(model, NO_OPTIONS)
        self._input_tokens = input_tokens

    def later_tokens(self, tokens: int, frame: Framing) -> Iterator[bytes]:
        return repeat(frame(self.stream(_TOKEN)))

    def catch_up(self, text: str) -> None:
        """No event of this API repeats the text."""

    def _emit(self, name: str, **fields: Any) -> None:
        if name == "message_start":
            self._reply.usage.input_tokens = self._input_tokens
        super()._emit(name, **fields)


class Blocks:
    def __init__(self, body: ResponsesBody | MessagesBody, default_tokens: int) -> None:
        self.streamed = bool(body.stream)
        self.input_tokens = body.prompt_tokens()
        model = body.model or MODEL
        self._encoder: _Responses | _Messages
        if isinstance(body, MessagesBody):
            self.output_tokens = body.max_tokens
            self._encoder = _Messages(model, self.input_tokens)
        else:
            self.output_tokens = body.max_output_tokens or default_tokens
            echoed = ResponseRequest(model=model, max_output_tokens=body.max_output_tokens)
            self._encoder = _Responses(model, NO_OPTIONS, echoed)
        self.opening = self._encoder.stream([]) if self.streamed else b""

    def frames(self, frame: Framing) -> Iterator[bytes]:
        first, later = [frame(self._encoder.stream(_TOKEN))], self.output_tokens - 1
        return chain(first, self._encoder.later_tokens(later, frame) if later else ())

    def ending(self, timings: Timings) -> bytes:
        end: list[Event] = [FINISH, Usage(self.input_tokens, self.output_tokens, 0, timings)]
        if not self.streamed:
            self._encoder.gather([Text(0, WORD * self.output_tokens), *end])
            return self._encoder.gathered()
        # The encoder has seen two tokens. The others were copies.
        self._encoder.catch_up(WORD * max(self.output_tokens - 2, 0))
        return self._encoder.stream(end)
