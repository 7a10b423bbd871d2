"""A whole reply, as the library's callers get it."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from tokenrig.core import reply as fold
from tokenrig.core.events import Logprobs, Timings, TokenLogprob, Usage
from tokenrig.core.requests import ToolCall
from tokenrig.protocol.tools import RepliedCall


class Candidate(dict[str, Any]):
    """A dict in OpenAI's shape, whose keys are attributes too."""

    __slots__ = ()
    token: str
    logprob: float
    bytes: list[int]

    # A type checker that saw this would accept any misspelling.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            try:
                return self[name]
            except KeyError:
                raise AttributeError(name) from None


class TokenEntry(Candidate):
    __slots__ = ()
    top_logprobs: list[Candidate]


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str
    # The stop string that ended it, if one did.
    stop_reason: str | None
    # Whether a provider marked the text as the model's refusal to answer.
    refused: bool
    # None unless they were asked for and the engine gave them.
    logprobs: list[TokenEntry] | None

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return math.fsum(entry["logprob"] for entry in self.logprobs)

    @property
    def message(self) -> dict[str, Any]:
        """This reply as a message to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            calls = [RepliedCall.of(call) for call in self.tool_calls]
            message["tool_calls"] = msgspec.to_builtins(calls)
            # A model needs its reasoning to go on after its tool calls, but not in other turns.
            if self.reasoning:
                message["reasoning_content"] = self.reasoning
        return message


def _as_choice(choice: Choice) -> dict[str, Any]:
    return {field.name: getattr(choice, field.name) for field in fields(Choice)}


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply(Choice):
    """The first choice. With `n`, `choices` has them all, and `usage` is for all together."""

    usage: Usage
    _others: tuple[Choice, ...]

    @property
    def choices(self) -> list[Choice]:
        return [Choice(**_as_choice(self)), *self._others]

    def to_dict(self) -> dict[str, Any]:
        """The reply as plain values that JSON can hold."""
        usage = msgspec.structs.asdict(self.usage)
        plain: dict[str, Any] = msgspec.to_builtins({"choices": self.choices, "usage": usage})
        return plain

    def __repr__(self) -> str:
        more = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        shown = {"text": self.text, **{name: value for name, value in more.items() if value}}
        shown["finish_reason"] = self.finish_reason
        return f"Reply({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def reply_of(folded: fold.Reply, *, with_logprobs: bool) -> Reply:
    choices = [_choice(choice, with_logprobs) for choice in folded.choices]
    return _reply(choices, folded.usage or Usage())


def _choice(folded: fold.Choice, with_logprobs: bool) -> Choice:
    assert folded.finish is not None
    # A remote may ignore the option, and an empty sum would then claim certainty.
    given = folded.logprobs or not (folded.pieces or folded.thoughts or folded.calls)
    return Choice(
        text=folded.text,
        reasoning=folded.reasoning,
        tool_calls=folded.tool_calls,
        finish_reason=folded.finish.reason,
        stop_reason=folded.finish.stop_reason,
        refused=folded.refused,
        logprobs=list(map(_entry, folded.logprobs)) if with_logprobs and given else None,
    )


class _SavedCandidate(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]


class _SavedEntry(_SavedCandidate):
    top_logprobs: list[_SavedCandidate]


class _SavedChoice(msgspec.Struct):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str
    stop_reason: str | None
    refused: bool
    logprobs: list[_SavedEntry] | None

    def choice(self) -> Choice:
        saved = msgspec.structs.asdict(self)
        if self.logprobs is not None:
            saved["logprobs"] = [
                TokenEntry(entry, top_logprobs=list(map(Candidate, entry["top_logprobs"])))
                for entry in msgspec.to_builtins(self.logprobs)
            ]
        return Choice(**saved)


class _SavedUsage(msgspec.Struct):
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    timings: Timings | None
    reasoning_tokens: int | None


class SavedReply(msgspec.Struct):
    """What `to_dict` gives, on its way back from a file."""

    choices: Annotated[list[_SavedChoice], msgspec.Meta(min_length=1)]
    usage: _SavedUsage

    def reply(self) -> Reply:
        usage = Usage(**msgspec.structs.asdict(self.usage))
        return _reply([saved.choice() for saved in self.choices], usage)


def _reply(choices: list[Choice], usage: Usage) -> Reply:
    return Reply(**_as_choice(choices[0]), usage=usage, _others=tuple(choices[1:]))


def _entry(event: Logprobs) -> TokenEntry:
    return TokenEntry(_candidate(event.chosen), top_logprobs=list(map(_candidate, event.top)))


def _candidate(given: TokenLogprob) -> Candidate:
    return Candidate(token=given.token, logprob=given.logprob, bytes=list(given.piece))
