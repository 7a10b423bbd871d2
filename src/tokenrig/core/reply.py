"""A whole reply is a fold over its stream, so streamed and unstreamed answers cannot differ."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenrig.core.events import Event, Finish, Logprobs, Text, Usage


@dataclass
class Choice:
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish: Finish | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Reply:
    def __init__(self, choices: int) -> None:
        self.choices = [Choice() for _ in range(choices)]
        self.usage: Usage | None = None

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Text():
                    self.choices[event.choice].pieces.append(event.text)
                case Logprobs():
                    self.choices[event.choice].logprobs.append(event)
                case Finish():
                    self.choices[event.choice].finish = event
                case Usage():
                    self.usage = event
