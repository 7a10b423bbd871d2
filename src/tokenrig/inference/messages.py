"""The messages between the server and a worker."""

import traceback

import msgspec

from tokenrig.backends.engine_info import Activity, EngineInfo
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, TokenrigError
from tokenrig.core.events import Event, Vectors
from tokenrig.core.requests import Embedding, Generation, Prompt
from tokenrig.models.files import ModelFiles

# The id under which loading is answered. Requests count from 1.
LOADING = 0


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Fetch(_Message):
    """The first message to a Ray node."""

    settings: ModelSettings
    # The worker's entry point, which the node runs once it has the files.
    worker: str


class Load(_Message):
    settings: ModelSettings
    files: ModelFiles
    threads: int
    memory_limit: int | None
    # The text of `chat_template`, for a worker on a machine that doesn't have the file.
    template: str | None = None


class Granted(_Message):
    """The answer to a `Claim`."""


class Threads(_Message):
    count: int
    # The cores to let its threads run on. Empty puts each back where it was at the start.
    cores: list[int]


class Submit(_Message):
    id: int
    request: Generation


class Embed(_Message):
    id: int
    request: Embedding


class Cancel(_Message):
    id: int


class Tokenize(_Message):
    id: int
    prompt: Prompt
    add_start: bool
    request: Generation | None = None


class Detokenize(_Message):
    id: int
    tokens: tuple[int, ...]


class Note(_Message):
    """A line for the server's log."""

    line: str


class Fetched(_Message):
    id: int
    files: ModelFiles


class Claim(_Message):
    id: int
    size: int
    on_gpu: bool


class Loaded(_Message):
    id: int
    info: EngineInfo
    notes: list[str]


class Answer(_Message):
    """The reply to `Embed`, `Tokenize` or `Detokenize`, and to a `Submit` that is accepted."""

    id: int
    tokens: list[int] = msgspec.field(default_factory=list)
    text: str = ""
    vectors: Vectors | None = None
    # The total length of a `Submit`'s prompts.
    input_tokens: int | None = None


class Failed(_Message):
    id: int
    failure: Failure


class Broken(_Message):
    """The worker's last message: its backend failed."""

    cause: str


class Progress(_Message):
    """Sent after every forward pass, even without events, as it is the worker's heartbeat."""

    events: list[tuple[int, list[Event]]]
    activity: Activity


Command = Load | Granted | Threads | Submit | Embed | Cancel | Tokenize | Detokenize
Reply = Fetched | Claim | Loaded | Answer
Report = Reply | Note | Failed | Broken | Progress


def failed(id: int, error: Exception) -> Failed:
    """Wraps any exception, so that a bug which one request meets doesn't end the whole worker."""
    if isinstance(error, TokenrigError):
        return Failed(id, Failure.of(error))
    # Its message may quote the request, so that goes through the server's log, which escapes it.
    traceback.print_tb(error.__traceback__)
    return Failed(id, Failure(500, f"Preparing the prompt failed: {error!r}"))
