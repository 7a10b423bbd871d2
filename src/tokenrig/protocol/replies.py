"""What the replies of chat and text completions share: the envelope, usage, and when to send."""

import functools
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import (
    Event,
    Extras,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    Timings,
    ToolCallArguments,
    ToolCallStart,
    Usage,
)
from tokenrig.core.reply import Choice, Reply
from tokenrig.core.requests import Generation
from tokenrig.protocol import sse
from tokenrig.protocol.errors import encode_error

C = TypeVar("C")
# The events that get a chunk each.
Piece = Text | Reasoning | ToolCallStart | ToolCallArguments | Finish

_encode = msgspec.json.Encoder().encode


def with_fields(ours: msgspec.Struct, theirs: dict[str, Any]) -> Any:
    """`ours` with a remote's own fields added. Where both have a field, ours wins."""
    if not theirs:
        return ours
    config = ours.__struct_config__
    fields = {config.tag_field: config.tag} if config.tag_field else {}
    fields |= {k: value for k, value in msgspec.structs.asdict(ours).items() if value is not UNSET}
    for name, value in theirs.items():
        own: Any = fields.setdefault(name, value)
        if isinstance(own, msgspec.Struct) and isinstance(value, dict):
            fields[name] = with_fields(own, value)
    return fields


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int


class CompletionTokensDetails(msgspec.Struct):
    reasoning_tokens: int


class CompletionUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | UnsetType = UNSET
    completion_tokens_details: CompletionTokensDetails | UnsetType = UNSET

    @classmethod
    def of(cls, usage: Usage) -> "CompletionUsage | UnsetType":
        """Counts that a remote left out are not made up."""
        read, written = usage.input_tokens, usage.output_tokens
        if read is None or written is None:
            return UNSET
        counts = cls(read, written, read + written)
        if usage.cached_tokens is not None:
            counts.prompt_tokens_details = PromptTokensDetails(usage.cached_tokens)
        if usage.reasoning_tokens is not None:
            counts.completion_tokens_details = CompletionTokensDetails(usage.reasoning_tokens)
        return counts


class Completion(msgspec.Struct, Generic[C]):
    """A whole reply, or one chunk of a stream. `timings` comes with the last chunk."""

    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: CompletionUsage | UnsetType | None = UNSET
    timings: Timings | UnsetType = UNSET


class Encoder(Protocol):
    """One request's reply in some API: streamed, or else gathered and given whole."""

    # These three may be changed before the first event is encoded, as when a fallback answers.
    model: str
    request: Generation
    input_tokens: int | None
    keepalive: bytes

    def stream(self, events: list[Event]) -> bytes:
        """With no events, whatever a stream begins with."""

    def failure(self, error: TokenrigError) -> bytes:
        """The end of a stream that has failed."""

    def gather(self, events: list[Event]) -> None: ...

    def gathered(self) -> bytes: ...


class ReplyEncoder(ABC):
    """The `Encoder` of chat and text completions."""

    keepalive = sse.KEEPALIVE
    input_tokens: int | None = None
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, request: Generation, *, include_usage: bool) -> None:
        self.id = self.id_prefix + secrets.token_hex(12)
        self._created = int(time.time())
        self.model = model
        self.request = request
        self._include_usage = include_usage
        self._wants_logprobs = request.top_logprobs is not None
        # A token whose text is held back has its logprobs sent with the text, not before.
        self._unsent: defaultdict[int, list[Logprobs]] = defaultdict(list)
        # For each choice that has begun, what comes before and after the text in its chunks.
        self._frames: dict[int, tuple[bytes, bytes]] = {}
        # A remote's own fields are sent with the finish of their choice, or with the last chunk.
        self._extras: dict[int, Extras] = {}

    @functools.cached_property
    def _reply(self) -> Reply:
        return Reply(self.request.choices)

    def gather(self, events: list[Event]) -> None:
        self._reply.add(events)

    def gathered(self) -> bytes:
        return self.whole(self._reply)

    def failure(self, error: TokenrigError) -> bytes:
        return sse.encode_event(encode_error(error)) + sse.encode_event(sse.DONE)

    def whole(self, reply: Reply) -> bytes:
        assert reply.usage is not None
        choices = [self._whole_choice(i, choice) for i, choice in enumerate(reply.choices)]
        for i, choice in enumerate(reply.choices):
            if choice.extras is not None:
                choices[i] = self._extended(choices[i], choice.extras)
        usage, timings = CompletionUsage.of(reply.usage), reply.usage.timings or UNSET
        head = (self.id, self.whole_object, self._created, self.model)
        whole = Completion(*head, choices, usage, timings)
        return _encode(_with_extras(whole, reply.choices[0].extras))

    def stream(self, events: list[Event]) -> bytes:
        """Nearly every event is one more piece of text, and only that is encoded anew."""
        frames = self._frames
        data: list[bytes] = []
        for event in events:
            if type(event) is not Text or event.refusal or event.choice not in frames:
                data.append(self._chunks(events[len(data) :]))
                break
            data.append(_encode(event.text).join(frames[event.choice]))
        return b"".join(data)

    def _chunks(self, events: list[Event]) -> bytes:
        chunks: list[Any] = []
        end = b""
        for event in events:
            if isinstance(event, Logprobs):
                self._unsent[event.choice].append(event)
            elif isinstance(event, Extras):
                self._extras[event.choice] = event
            elif isinstance(event, Usage):
                if self._include_usage and (usage := CompletionUsage.of(event)) is not UNSET:
                    chunks.append(self._chunk([]))
                    chunks[-1].usage = usage
                if chunks:
                    chunks[-1].timings = event.timings or UNSET
                    chunks[-1] = _with_extras(chunks[-1], self._extras.get(0))
                end = sse.encode_event(sse.DONE)
            else:
                logprobs = self._unsent.pop(event.choice, [])
                if event.choice:
                    openings = self._before(event.choice, scored=bool(logprobs))
                    chunks += [self._chunk([opening]) for opening in openings]
                delta = self._delta(event, logprobs)
                if isinstance(event, Finish) and event.choice in self._extras:
                    delta = self._extended(delta, self._extras[event.choice])
                chunks.append(self._chunk([delta]))
                if not (self._wants_logprobs or event.choice in self._frames):
                    self._frames[event.choice] = self._frame(event.choice)
        return b"".join([sse.encode_event(_encode(chunk)) for chunk in chunks]) + end

    def _frame(self, choice: int) -> tuple[bytes, bytes]:
        empty = self._chunk([self._delta(Text(choice, ""), [])])
        before, _, after = sse.encode_event(_encode(empty)).rpartition(b'""')
        return before, after

    def _chunk(self, choices: list[object]) -> Completion[object]:
        usage = None if self._include_usage else UNSET
        return Completion(self.id, self.chunk_object, self._created, self.model, choices, usage)

    def _before(self, choice: int, *, scored: bool) -> Iterable[object]:
        """What must be sent before a chunk of this choice. `scored`: the chunk has logprobs."""
        return ()

    def _extended(self, choice: Any, extras: Extras) -> object:
        """A whole choice, or that of its last chunk, with the remote's own fields."""
        return with_fields(choice, extras.of_choice)

    @abstractmethod
    def _whole_choice(self, index: int, choice: Choice) -> object: ...

    @abstractmethod
    def _delta(self, piece: Piece, logprobs: list[Logprobs]) -> object: ...


def _with_extras(completion: Completion[object], extras: Extras | None) -> object:
    if extras is None:
        return completion
    usage = {"usage": extras.usage} if completion.usage else {}
    return with_fields(completion, extras.reply | usage)
