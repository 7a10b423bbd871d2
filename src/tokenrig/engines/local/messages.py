"""What the server and a worker say to each other."""

import msgspec

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure
from tokenrig.core.events import Event
from tokenrig.core.requests import Generation, Prompt
from tokenrig.models.files import ModelFiles

# The id under which loading is answered. Requests count from 1.
LOADING = 0


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Load(_Message):
    settings: ModelSettings
    files: ModelFiles
    threads: int


class Submit(_Message):
    id: int
    request: Generation


class Cancel(_Message):
    id: int


class Tokenize(_Message):
    id: int
    prompt: Prompt
    add_start: bool


class Detokenize(_Message):
    id: int
    tokens: tuple[int, ...]


class Loaded(_Message):
    id: int
    context: int
    notes: list[str]


class Answer(_Message):
    """To `Tokenize` or `Detokenize`; and, empty, to a `Submit` that is valid."""

    id: int
    tokens: list[int] = msgspec.field(default_factory=list)
    text: str = ""


class Failed(_Message):
    id: int
    failure: Failure


class Broken(_Message):
    """The worker's last message: its backend failed."""

    cause: str


class Progress(_Message):
    """One for each forward pass, with or without events: it also shows the worker is not hung."""

    events: list[tuple[int, list[Event]]]


Command = Load | Submit | Cancel | Tokenize | Detokenize
Report = Loaded | Answer | Failed | Broken | Progress
