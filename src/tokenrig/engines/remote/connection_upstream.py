"""A remote: where it is, and how it is spoken to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenrig.config.settings import Task
from tokenrig.protocol.sse import MAX_EVENT_BYTES
from tokenrig.protocol.urls import ApiAddress


@dataclass(frozen=True)
class Upstream:
    # What messages call it, as the subject of a sentence.
    name: str
    address: ApiAddress = field(repr=False)
    # Its name for the model. None sends no name.
    model: str | None = None
    # With the key. Their values are hidden in errors.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    retries: int = 2
    # Seconds for a whole request, with its retries.
    timeout: float = 600
    # Seconds of silence in a streamed request.
    idle_timeout: float = 120
    ca_bundle: str | None = None
    # Whether HTTPS_PROXY, HTTP_PROXY and NO_PROXY apply.
    use_proxy: bool = True
    # None goes by the model's name, and by what the remote says of max_tokens.
    reasoning_model: bool | None = None
    # For `EngineInfo`.
    engine: str = "openai"
    task: Task | None = None
    # What a message adds when the remote can't be reached, and when it answers 401.
    unreachable_remedy: str = "Check the address, and that the server is running."
    key_remedy: str = ""
    event_bytes: int = MAX_EVENT_BYTES
