"""The content of the simulator's replies. `token_scheduler.py` decides when it is sent."""

import base64
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, count, repeat
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.random import default_rng

from tokenrig.core.events import Event, Finish, Text, Timings, Usage
from tokenrig.core.reply import Reply
from tokenrig.core.requests import Generation, Sampling
from tokenrig.protocol.anthropic.reply import MessagesEncoder
from tokenrig.protocol.chat import ChatEncoder
from tokenrig.protocol.completions import CompletionEncoder
from tokenrig.protocol.responses.encoder import ResponseEncoder
from tokenrig.protocol.responses.request import ResponseRequest
from tokenrig.simulator.requests import (
    MODEL,
    ChatBody,
    EmbeddingsBody,
    GenerationBody,
    Input,
    MessagesBody,
    ResponsesBody,
    count_tokens,
)

# One token in every common vocabulary, however often it is repeated.
WORD = " the"
NO_OPTIONS = Generation((), Sampling())
FINISH = Finish(0, "length")
# Wraps events for the connection that they go to.
Framing = Callable[[bytes], bytes]


class Content(Protocol):
    streamed: bool
    input_tokens: int
    output_tokens: int
    # What a stream says at once, before it has a slot.
    opening: bytes

    def frames(self, frame: Framing) -> Iterator[bytes]:
        """One for each token of a stream. Taking the next must cost next to nothing."""

    def ending(self, timings: Timings) -> bytes:
        """What follows a stream's last token, or else the whole body."""


class TextContent:
    opening = b""

    def __init__(self, body: GenerationBody, default_tokens: int) -> None:
        self.streamed = bool(body.stream)
        self.input_tokens = body.prompt_tokens()
        self.output_tokens = body.max_completion_tokens or body.max_tokens or default_tokens
        usage = bool(body.stream_options and body.stream_options.include_usage)
        encoder = ChatEncoder if isinstance(body, ChatBody) else CompletionEncoder
        self._encoder = encoder(body.model or MODEL, NO_OPTIONS, include_usage=usage)

    def frames(self, frame: Framing) -> Iterator[bytes]:
        """The first names the role. All later ones are alike."""
        first, later = (frame(self._encoder.stream([Text(0, WORD)])) for _ in range(2))
        return chain([first], repeat(later))

    def ending(self, timings: Timings) -> bytes:
        end: list[Event] = [FINISH, Usage(self.input_tokens, self.output_tokens, 0, timings)]
        if self.streamed:
            return self._encoder.stream(end)
        reply = Reply(1)
        reply.add((Text(0, WORD * self.output_tokens), *end))
        return self._encoder.whole(reply)


class VectorContent:
    """Unit vectors that mean nothing, but are the same for the same input."""

    streamed = False
    output_tokens = 0
    opening = b""

    def __init__(self, body: EmbeddingsBody) -> None:
        inputs = body.inputs()
        self.input_tokens = sum(map(count_tokens, inputs))
        self._seeds = [_seed(each) for each in inputs]
        self._model, self._width = body.model or MODEL, body.width
        self._packed = body.encoding_format == "base64"

    def frames(self, frame: Framing) -> Iterator[bytes]:
        return iter(())

    def ending(self, timings: Timings) -> bytes:
        data = [
            {"object": "embedding", "index": index, "embedding": self._vector(seed)}
            for index, seed in enumerate(self._seeds)
        ]
        usage = {"prompt_tokens": self.input_tokens, "total_tokens": self.input_tokens}
        head = {"object": "list", "model": self._model}
        return msgspec.json.encode(head | {"data": data, "usage": usage, "timings": timings})

    def _vector(self, seed: int) -> object:
        numbers = default_rng(seed).standard_normal(self._width)
        unit = (numbers / np.linalg.norm(numbers)).astype("<f4")
        return base64.b64encode(unit.tobytes()).decode() if self._packed else unit.tolist()


def _seed(given: Input) -> int:
    return zlib.crc32(msgspec.json.encode(given))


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


class BlockContent:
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
