"""One measured request. These types are a stored format, so add fields only at the end."""

import msgspec

OK = "ok"
CANCELLED = "cancelled"


class Chunks(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One entry in each list for every chunk. An unstreamed reply is held as one chunk."""

    # Since the request's start.
    times_us: list[int] = []
    texts: list[str] = []
    # Each of these three lists is empty if no chunk has such a value.
    reasonings: list[str] = []
    # A tool call's name and arguments, as they came.
    calls: list[str] = []
    tokens: list[int] = []
    # The model that the reply named, if that was not the one asked.
    other_model: str | None = None

    def pieces(self) -> list[str]:
        """Returns the reasoning, the text and the tool call of each chunk, joined."""
        if not (self.reasonings or self.calls):
            return self.texts
        parts = filter(None, (self.reasonings, self.texts, self.calls))
        return list(map("".join, zip(*parts, strict=True)))


class Transcript(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The bulky parts of a request, which metrics don't need. Keys are redacted."""

    request_body: bytes = b""
    # The reply's headers, with names in lower case.
    headers: dict[str, str] = {}
    # For a failed request: the end of its stream, or the start of any other reply.
    error_body: str | None = None


class Record(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A failed or cancelled request keeps whatever was observed, but counts in no timing metric."""

    # The index of its level in the run.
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
    # When the request started, in seconds since the run began.
    start_s: float
    # How late the request started (in open loop only), and how long it waited for a connection.
    start_delay_ms: float | None = None
    wait_ms: float = 0
    # For the first request on a connection, which may have been opened ahead.
    connect_ms: float | None = None
    # Times since the request's start. For a request that succeeded, `elapsed_ms` is its latency.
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
    # None unless the query asked for transcripts.
    transcript: Transcript | None = None
