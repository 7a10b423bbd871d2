"""A reply as blocks, each of which ends before the next begins, as Responses and Messages have it.

Events promise no such order: a remote may go back and forth between two calls.
"""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import (
    Event,
    Extras,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
    Usage,
)
from tokenrig.core.requests import Generation
from tokenrig.protocol import sse
from tokenrig.protocol.signatures import Signatures, signatures_in

Kind = Literal["text", "refusal", "reasoning", "call"]

_CUT = ("length", "content_filter")
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


def is_object(text: str) -> bool:
    try:
        _OBJECT.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


@dataclass
class Block:
    kind: Kind
    call: ToolCallStart | None = None
    pieces: list[str] = field(default_factory=list)
    # Text that waits until earlier blocks have ended, each piece with the logprobs of its tokens.
    unsent: list[tuple[str, list[Logprobs]]] = field(default_factory=list)
    opened: bool = False
    # What the client is to send back with reasoning. Such a block may have no text at all.
    signature: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def may_end(self) -> bool:
        """A call's arguments may go on after another block has begun, until they are whole."""
        if self.call is None:
            return True
        last = next((piece for piece in reversed(self.pieces) if piece.strip()), "")
        return last.rstrip().endswith("}") and is_object(self.text)


class BlockEncoder(ABC):
    """Encodes one choice. An unstreamed reply takes the same steps, but sends no events."""

    keepalive = sse.KEEPALIVE
    input_tokens: int | None = None
    # Whether a reply with no calls may end in a block that holds only a signature.
    signs_after_text: ClassVar[bool]

    def __init__(self, model: str, request: Generation) -> None:
        self.model = model
        self.request = request
        self._begun = False
        self._streamed = True
        self._out: list[bytes] = []
        # The blocks that have not ended. The first is the one being streamed.
        self._blocks: deque[Block] = deque()
        self._calls: dict[int, Block] = {}
        self._logprobs: list[Logprobs] = []
        self._finish: Finish | None = None
        self._extras = Extras(0)
        # The signatures that no block carries yet.
        self._signatures = Signatures()

    def stream(self, events: list[Event]) -> bytes:
        if not self._begun:
            self._begun = True
            self._begin()
        for event in events:
            self._take(event)
        return self._written()

    def failure(self, error: TokenrigError) -> bytes:
        opening = self.stream([])
        self._fail(error)
        return opening + self._written()

    def gather(self, events: list[Event]) -> None:
        self._streamed = False
        self.stream(events)

    @abstractmethod
    def gathered(self) -> bytes: ...

    def _take(self, event: Event) -> None:
        match event:
            case Text():
                self._add(self._last("refusal" if event.refusal else "text"), event.text)
            case Reasoning():
                self._add(self._last("reasoning"), event.text)
            case ToolCallStart():
                if event.extra_content:
                    self._signatures.calls[event.id] = {"extra_content": event.extra_content}
                self._sign()
                self._calls[event.index] = Block("call", event)
                self._blocks.append(self._calls[event.index])
                self._advance()
            case ToolCallArguments():
                self._add(self._calls[event.index], event.text)
            case Logprobs():
                self._logprobs.append(event)
            case Extras():
                earlier, self._extras = self._extras.message, event
                new = {k: v for k, v in signatures_in(event.message).items() if v != earlier.get(k)}
                self._signatures.update(Signatures(new, event.calls))
            case Finish():
                after_text = self.signs_after_text and event.reason not in _CUT
                if self._calls or after_text or self._is_last("reasoning"):
                    self._sign()
                self._finish = event
                self._advance()
            case Usage():
                assert self._finish is not None
                self._end(self._finish, event)

    def _is_last(self, kind: Kind) -> bool:
        return bool(self._blocks) and self._blocks[-1].kind == kind

    def _last(self, kind: Kind) -> Block:
        if not self._is_last(kind):
            if kind != "reasoning":
                self._sign()
            self._blocks.append(Block(kind))
        return self._blocks[-1]

    def _sign(self) -> None:
        """Signatures go with the reasoning that has just ended, or else in a block of their own."""
        if self._signatures:
            self._last("reasoning").signature = self._signatures.encode()
            self._signatures = Signatures()

    def _remotes_fields(self) -> dict[str, Any]:
        """The remote's own fields, all at the reply's top level: these APIs have no other place."""
        return self._extras.reply | self._extras.of_choice | self._extras.message

    def _add(self, block: Block, text: str) -> None:
        block.pieces.append(text)
        block.unsent.append((text, self._logprobs))
        self._logprobs = []
        self._advance()

    def _advance(self) -> None:
        blocks, finish = self._blocks, self._finish
        while blocks:
            block = blocks[0]
            if not block.opened:
                block.opened = True
                self._open(block)
            for text, logprobs in block.unsent:
                self._extend(block, text, logprobs)
            block.unsent.clear()
            if finish is None and not (len(blocks) > 1 and block.may_end):
                return
            blocks.popleft()
            cut = finish is not None and finish.reason in _CUT
            self._close(block, cut=cut and not (block.may_end if block.call else blocks))

    def _send(self, name: str, event: object) -> None:
        if self._streamed:
            self._out.append(sse.encode_named(name, msgspec.json.encode(event)))

    def _written(self) -> bytes:
        data = b"".join(self._out)
        self._out.clear()
        return data

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _extend(self, block: Block, text: str, logprobs: list[Logprobs]) -> None: ...

    @abstractmethod
    def _close(self, block: Block, *, cut: bool) -> None: ...

    @abstractmethod
    def _end(self, finish: Finish, usage: Usage) -> None: ...

    @abstractmethod
    def _fail(self, error: TokenrigError) -> None: ...
