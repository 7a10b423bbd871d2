"""What is noted about one request as it is served, for its log line and the metrics."""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import Scope

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Event, Finish, Logprobs, Usage, Vectors
from tokenrig.core.requests import Prompt

# nginx's status for a client that left, which dashboards know.
CLIENT_LEFT = 499

_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
# W3C Trace Context. Later versions may add fields.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    r"(-[!-~]{0,200})?"
)
_TRACESTATE = re.compile(r"[ -~]{1,1024}")


@dataclass
class RequestRecord:
    id: str
    # The tracing headers that are passed on to a remote.
    trace: dict[str, str]
    trace_id: str | None = None
    began: float = field(default_factory=time.monotonic)
    # The status that was sent, and whether the whole body followed it.
    sent_status: int | None = None
    sent_whole: bool = False
    error: TokenrigError | None = None
    # Configured names: the model that was asked, and another if that one answered.
    model: str | None = None
    fallback: str | None = None
    prompts: Sequence[Prompt] = ()
    ttft_s: float | None = None
    usage: Usage = field(default_factory=Usage)
    _awaits_token: bool = False

    @classmethod
    def of(cls, headers: Headers) -> "RequestRecord":
        """A caller's id and trace are kept if they are well formed."""
        id = headers.get("x-request-id", "")
        if not _ID.fullmatch(id):
            id = f"req_{secrets.token_hex(12)}"
        record = cls(id, {"x-request-id": id})
        if parent := _TRACEPARENT.fullmatch(headers.get("traceparent", "")):
            record.trace["traceparent"], record.trace_id = parent[0], parent[1]
            if _TRACESTATE.fullmatch(state := ",".join(headers.getlist("tracestate"))):
                record.trace["tracestate"] = state
        return record

    @property
    def status(self) -> int:
        """How it really ended: a stream that began with 200 may have failed, or been left."""
        if self.error is not None:
            return self.error.status
        # Clients hang up as soon as they have read [DONE].
        delivered = self.sent_whole or self.usage.output_tokens is not None
        return (delivered and self.sent_status) or CLIENT_LEFT

    def answering(self, model: str, *, timed: bool) -> None:
        """`timed` is false if the first events would be the whole reply."""
        self.fallback = None if model == self.model else model
        self._awaits_token = timed

    def saw(self, events: list[Event]) -> None:
        if self._awaits_token and not all(isinstance(e, Logprobs | Finish | Usage) for e in events):
            self.ttft_s, self._awaits_token = time.monotonic() - self.began, False
        if isinstance(last := events[-1], Usage):
            self.usage = last

    def embedded(self, model: str, vectors: Vectors) -> None:
        self.answering(model, timed=False)
        self.usage = Usage(vectors.input_tokens)


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope["record"]
    return record
