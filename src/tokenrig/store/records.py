"""One request as it is kept. These shapes are a stored format: add fields at the end only."""

import msgspec

OK = "ok"
CANCELLED = "cancelled"


class Chunks(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One entry in each list for every chunk. An unstreamed reply is held as one chunk."""

    # Since the request's start.
    times_us: list[int] = []
    texts: list[str] = []
    # These three are empty where there is nothing to say.
    reasonings: list[str] = []
    # A tool call's name and arguments, as they came.
    calls: list[str] = []
    tokens: list[int] = []
    # The model that the reply named, if that was not the one asked.
    other_model: str | None = None

    def pieces(self) -> list[str]:
        """All that each chunk held."""
        if not (self.reasonings or self.calls):
            return self.texts
        parts = filter(None, (self.reasonings, self.texts, self.calls))
        return list(map("".join, zip(*parts, strict=True)))


class Transcript(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The bulky rest, with keys hidden."""

    request_body: bytes = b""
    # Of the reply, with names in lower case.
    headers: dict[str, str] = {}
    # Of a failed request: the end of a stream, or the start of any other reply.
    error_body: str | None = None


class Record(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A failed or cancelled request has whatever was seen of it, and enters no figure."""

    # Its place among the run's levels.
    level: int
    warmup: bool = False
    # These three count from 0. In open loop, every conversation has a user of its own.
    number: int
    user: int = 0
    turn: int = 0
    # OK, CANCELLED, or the cause of its failure.
    outcome: str = OK
    detail: str | None = None
    http_status: int | None = None
    request_id: str | None = None
    finish_reason: str | None = None
    # Since the run began.
    start_s: float
    # Before the start: since it was due, in open loop; and how long it waited for a connection.
    start_delay_ms: float | None = None
    wait_ms: float = 0
    # For the first request on a connection, which may have been opened ahead.
    connect_ms: float | None = None
    # From the start. For a request that succeeded, `elapsed_ms` is its latency.
    first_byte_ms: float | None = None
    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    elapsed_ms: float
    tpot_ms: float | None = None
    longest_gap_ms: float | None = None
    # The server's own `timings`.
    queue_ms: float | None = None
    prefill_ms: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    max_tokens: int | None = None
    token_source: str | None = None
    characters: int = 0
    # None for a reply that was not streamed.
    chunk_count: int | None = None
    chunks: Chunks = Chunks()
    # None when it was not asked for.
    transcript: Transcript | None = None
