"""The messages between a run and its senders: orders go to a sender, and reports come back."""

from collections.abc import Iterator
from itertools import count

import msgspec

from tokenrig.loadtest.exchange import Exchange, Sent
from tokenrig.loadtest.network import Route
from tokenrig.loadtest.recording.reply_reader import Failed
from tokenrig.loadtest.rows import Endpoint
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream.negotiation import ProviderQuirks


class Share(msgspec.Struct, frozen=True):
    """A sender's part of a stage, which is dealt round `seats` like cards.

    The seats are the users of a closed loop, or else the senders themselves.
    """

    sender: int
    senders: int
    seats: int

    @property
    def own_seats(self) -> range:
        return range(self.sender, self.seats, self.senders)

    def numbers(self) -> Iterator[int]:
        return (first + seat for first in count(0, self.seats) for seat in self.own_seats)

    def of(self, total: int) -> int:
        rounds, left = divmod(total, self.seats)
        return rounds * len(self.own_seats) + len(range(self.sender, left, self.senders))


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Setup(_Message, frozen=True):
    sender: int
    route: Route
    post_head: bytes
    secrets: Secrets
    timeouts_s: tuple[float, float]
    # The run's folder. A sender on a cluster has none: it is sent the dataset cache, and sends its
    # requests back.
    folder: bytes | None
    words: list[str]
    # When the run began, on the run's monotonic clock. A sender only copies it into its records.
    origin: int
    echo: bool
    endpoint: Endpoint = "chat"
    open_files: int = 0
    # These senders share the machine's memory.
    senders_on_machine: int = 1

    def for_sender(self, sender: int) -> "Setup":
        return msgspec.structs.replace(self, sender=sender, echo=self.echo and sender == 0)


class DatasetCachePiece(_Message, frozen=True):
    file: str
    data: bytes


class AskTime(_Message, frozen=True):
    asked: int


class Time(_Message, frozen=True):
    asked: int
    now: int


class FinishedRequest(_Message, frozen=True):
    sent: Sent


class Ask(_Message, frozen=True):
    """For a request that is no part of the load."""

    request: bytes


class Prepare(_Message, frozen=True):
    # JSON, since MessagePack's integers are too short for what `--extra` may hold.
    settings: bytes
    level: int
    warmup: bool
    share: Share
    # Where to continue in the synthetic prompts and in the dataset's rows, after earlier stages.
    first_place: int
    first_row: int
    tokens_left: int | None
    # Whether the server has accepted a request of this run.
    trusted: bool
    # How many levels the run may have. Each level has its own series of synthetic prompts.
    most_levels: int = 1
    tell_pending: bool = False
    # If None, requests follow what is known of the provider in advance.
    quirks: ProviderQuirks | None = None
    # Whether the stage restarts with changed requests if its first ones are refused.
    may_restart: bool = False


class Go(_Message, frozen=True):
    at: int


class Stop(_Message, frozen=True):
    # The stage will start again, so its refused requests are not recorded.
    discard: bool = False


class Refused(_Message, frozen=True):
    """All of its first requests were refused, perhaps for their spelling. It awaits an order."""

    refusal: Failed


class Underway(_Message, frozen=True):
    """A sender has recorded a request, so the stage can't start again. The run tells the others."""


class AcceptedElsewhere(_Message, frozen=True):
    """The server has accepted another sender's request."""


class Accepted(_Message, frozen=True):
    """The server has accepted this sender's first request."""


class LastingRefusal(_Message, frozen=True):
    """It has only been refused, in a way that will last."""

    refusal: Failed


class Answer(_Message, frozen=True):
    exchange: Exchange


class Heartbeat(_Message, frozen=True):
    """Sent every second, so that a sender which is idle can be told from one that is frozen."""


class Ready(_Message, frozen=True):
    pass


class Pending(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A request in flight."""

    number: int
    age_ms: float
    # Whether the request is still waiting for its first token.
    silent: bool


class SenderProgress(_Message, frozen=True):
    started: int
    in_flight: int
    pending: list[Pending] = []


class Echo(_Message, frozen=True):
    """More of the watched reply's body."""

    data: bytes
    last: bool


class Done(_Message, frozen=True):
    lags_ms: bytes = b""
    cpu_share: float | None = None
    # One past the highest index of a conversation that was begun.
    rows_reached: int = 0
    tokens_spent: int = 0
    out_of_tokens: bool = False
    # Until when a 429 asked one of its users to wait.
    paused_until: int = 0
    # Why the sender itself could not go on.
    error: str | None = None


Order = (
    Setup | DatasetCachePiece | AskTime | Ask | Prepare | Go | AcceptedElsewhere | Underway | Stop
)
Report = (
    Time
    | FinishedRequest
    | Answer
    | Heartbeat
    | Ready
    | Accepted
    | LastingRefusal
    | Refused
    | Underway
    | SenderProgress
    | Echo
    | Done
)
