"""Builds a whole reply from its events, so streamed and unstreamed answers cannot differ."""

from collections.abc import Iterable
from dataclasses import dataclass, field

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
from tokenrig.core.requests import ToolCall


@dataclass
class Choice:
    pieces: list[str] = field(default_factory=list)
    refused: bool = False
    thoughts: list[str] = field(default_factory=list)
    calls: list[tuple[ToolCallStart, list[str]]] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish: Finish | None = None
    extras: Extras | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(self.thoughts)

    @property
    def tool_calls(self) -> list[ToolCall]:
        late = self.extras.calls if self.extras else {}
        return [
            ToolCall(
                start.id,
                start.name,
                "".join(pieces),
                start.extra_content or late.get(start.id, {}).get("extra_content"),
            )
            for start, pieces in self.calls
        ]


class Reply:
    def __init__(self, choices: int) -> None:
        self.choices = [Choice() for _ in range(choices)]
        self.usage: Usage | None = None

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Usage):
                self.usage = event
                continue
            choice = self.choices[event.choice]
            match event:
                case Text():
                    choice.pieces.append(event.text)
                    choice.refused |= event.refusal
                case Reasoning():
                    choice.thoughts.append(event.text)
                case ToolCallStart():
                    choice.calls.append((event, []))
                case ToolCallArguments():
                    choice.calls[event.index][1].append(event.text)
                case Logprobs():
                    choice.logprobs.append(event)
                case Extras():
                    choice.extras = event
                case Finish():
                    choice.finish = event
