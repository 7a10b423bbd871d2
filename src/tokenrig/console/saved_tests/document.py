"""The document of a saved test: the API's request body, stored as is in `tests` and `jobs`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from tokenrig.console.route import RequestSchema
from tokenrig.loadtest.capacity.document import By
from tokenrig.loadtest.result import Arrival
from tokenrig.loadtest.rows import Endpoint

# The options of `bench` that a test's `options` can't hold, and where each comes from instead.
# With any of the first six, a user could reach other hosts, or the server's keys and files.
SET_ELSEWHERE = {
    "ray": "server",
    "url": "target",
    "header": "target",
    "api_key_env": "target",
    "ca_file": "target",
    "model": "target",
    "reasoning_model": "target",
    "dataset": "upload",
    "trace": "upload",
    "name": "test",
}


class TestOptions(RequestSchema, frozen=True, kw_only=True, omit_defaults=True):
    """Each is the flag of `tokenrig bench` with the same name."""

    concurrency: str | int | list[int] | None = None
    rate: str | float | list[float] | None = None
    arrival: Arrival | None = None
    burstiness: float | None = None
    ramp: str | float | None = None
    trace_speed: float | None = None
    requests: int | None = None
    requests_per_user: int | None = None
    duration: str | float | None = None
    warmup: int | None = None
    max_total_tokens: int | None = None
    prompt: str | None = None
    encoding: str | None = None
    columns: (
        Annotated[str, Meta(max_length=1000)] | Annotated[list[str], Meta(max_length=100)] | None
    ) = None
    input_tokens: str | int | None = None
    prefix_tokens: int | None = None
    turns: int | None = None
    think_time: str | float | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    no_stream: bool = False
    ignore_eos: bool = False
    timeout: str | float | None = None
    idle_timeout: str | float | None = None
    thinking: Literal["on", "off"] | None = None
    no_usage: bool = False
    endpoint: Endpoint | None = None
    extra: dict[str, Any] | None = None
    slo: list[str] | None = None
    tokenizer: Annotated[str | None, Meta(description="Only an admin may set it.")] = None
    seed: int | None = None
    processes: int | None = None
    by: Annotated[By | None, Meta(description="Makes it a `tokenrig capacity` search.")] = None
    max: float | None = None


class Image(RequestSchema, frozen=True):
    upload: str


class Message(RequestSchema, frozen=True, kw_only=True):
    role: Literal["system", "user", "assistant"]
    text: str = ""
    images: Annotated[list[Image], Meta(max_length=32)] = []


class Test(RequestSchema, frozen=True, kw_only=True):
    name: Annotated[str, Meta(max_length=200)]
    description: Annotated[str, Meta(max_length=5000)] = ""
    # A target's id.
    target: str
    options: TestOptions = TestOptions()
    messages: Annotated[list[Message], Meta(max_length=200)] = []
    # Uploads' ids.
    dataset: str | None = None
    trace: str | None = None
    webhooks: Annotated[list[str], Meta(max_length=32)] = []

    def uploads(self) -> list[tuple[str, str]]:
        """Returns the field and the id of each upload that the test uses."""
        files = [("dataset", self.dataset), ("trace", self.trace)]
        images = [("messages", i.upload) for message in self.messages for i in message.images]
        return [(field, id) for field, id in (*files, *images) if id is not None]
