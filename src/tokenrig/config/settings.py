"""The shape of `tokenrig.toml`. Command-line options fill in the same structures."""

import ipaddress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tokenrig.config.applicability import check_applicable
from tokenrig.config.values import read_duration, read_size
from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Sampling
from tokenrig.protocol.sse import MAX_EVENT_BYTES

EngineName = Literal[
    "auto",
    "native",
    "llamacpp",
    "transformers",
    "openvino",
    "vllm",
    "llama-server",
    "openai",
    "azure",
]
ToolFormat = Literal[
    "auto",
    "hermes",
    "qwen-xml",
    "llama",
    "function-tag",
    "pythonic",
    "rubra",
    "mistral",
    "deepseek",
    "glm",
    "kimi",
    "harmony",
    "gemma",
]
Task = Literal["generate", "embed"]
Weights = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]
Tokens = Annotated[int, Meta(ge=16, le=2**24)]
# Seconds, or a text such as "15m". Read one with `seconds`.
Duration = Annotated[float, Meta(gt=0, le=10**9)] | str
# Bytes, or a text such as "16GiB". Read one with `size`.
Size = Annotated[int, Meta(ge=1, le=2**62)] | str

# llama.cpp's limit on the sequences in one context.
MAX_SLOTS = 256


def seconds(duration: Duration, name: str = "") -> float:
    value = read_duration(name, duration)
    if not 0 < value <= 10**9:
        raise InvalidInput(f"{name} must be a time above zero, such as 30s.")
    return value


def size(given: Size, name: str = "") -> int:
    return read_size(name, given)


def _check_units(settings: msgspec.Struct, durations: str, sizes: str) -> None:
    for names, read in ((durations, seconds), (sizes, size)):
        for name in names.split():
            if (value := getattr(settings, name)) is not None:
                read(value, name)


class ModelSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`applicability.py` says which engine takes which."""

    source: Annotated[str, Meta(min_length=1)]
    engine: EngineName = "auto"
    aliases: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    defaults: Sampling = Sampling()
    # None leaves it to the model's files.
    task: Task | None = None
    tool_format: ToolFormat = "auto"
    # What to count against the server's memory_limit, in place of an estimate.
    memory: Size | None = None
    idle_unload: Duration | None = None

    weights: Weights | None = None
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] = 32
    context: Tokens | None = None
    cache_tokens: Tokens | None = None
    batch_tokens: Annotated[int, Meta(ge=1, le=2**16)] = 512
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    prefix_cache: bool = True
    chat_template: str | None = None
    step_timeout: Duration = 120
    pooling: Literal["mean", "cls", "last"] | None = None
    # Whether a text that is too long to embed is cut, instead of refused.
    truncate: bool = False
    # Whether clients may send token ids to embed. Many send another model's, which look the same.
    allow_token_ids: bool = False

    gpu_layers: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    mmap: bool | None = None
    mlock: bool = False
    flash_attention: bool | None = None
    cache_type: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] = "f16"

    device: str | None = None
    trust_remote_code: bool = False

    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    start_timeout: Duration = 600

    base_url: str | None = None
    api_key_env: str | None = None
    api_version: str | None = None
    headers: dict[str, str] = {}
    ca_bundle: str | None = None
    retries: Annotated[int, Meta(ge=0, le=20)] = 2
    timeout: Duration = 600
    idle_timeout: Duration = 120
    reasoning_model: bool | None = None
    # With a tool_format: whether the remote's template ends its prompts inside the reasoning.
    reasoning_opened: bool = False

    speculation: bool = False

    # With a ray_address, any number, even 1, puts the model on the cluster.
    replicas: Annotated[int, Meta(ge=1, le=1024)] | None = None
    # What each replica asks of Ray, besides a CPU for each of its threads.
    gpus: Annotated[float, Meta(ge=0, le=64)] = 0

    # The most in one event of a remote's stream.
    event_bytes: Annotated[int, Meta(ge=1, le=2**31)] = MAX_EVENT_BYTES

    def __post_init__(self) -> None:
        _check_units(self, "idle_unload step_timeout start_timeout timeout idle_timeout", "memory")
        check_applicable(self, self.engine)
        if self.reasoning_opened and self.tool_format == "auto":
            raise InvalidInput(
                "reasoning_opened needs a tool_format, which says how reasoning ends. Set one, "
                "or take it out.",
                param="reasoning_opened",
            )
        if self.gpus > 1 and self.gpus % 1:
            raise InvalidInput("gpus must be a whole number, or a part of one GPU.", param="gpus")

    @property
    def workers(self) -> int:
        return self.replicas or 1


class ServerSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    # The addresses or networks of reverse proxies, whose word on a caller's address is believed.
    trusted_proxies: tuple[str, ...] = ()
    keepalive: Annotated[float, Meta(gt=0, le=3600)] = 15
    memory_limit: Size | None = None
    idle_unload: Duration | None = None
    # How long requests in flight get to finish, when their model is unloaded or the server stops.
    drain_timeout: Duration = 30
    log_format: Literal["text", "json"] = "text"
    log_prompts: bool = False

    def __post_init__(self) -> None:
        _check_units(self, "idle_unload drain_timeout", "memory_limit")
        self.proxy_networks()

    def proxy_networks(self) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
        try:
            return [ipaddress.ip_network(given) for given in self.trusted_proxies]
        except ValueError as error:
            raise InvalidInput(
                f"trusted_proxies: {error}. Give addresses or networks, such as 127.0.0.1 or "
                "10.0.0.0/8.",
                param="trusted_proxies",
            ) from None


class ConsoleSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    parallel_runs: Annotated[int, Meta(ge=1, le=64)] = 1
    # How long a sign-in lasts.
    session: Duration = "12h"
    upload_limit: Size = "256MiB"
    # For one run's processes together. By default, runs share half of the machine's memory.
    run_memory: Size | None = None
    # Where people reach the console, for the links in notifications.
    url: str | None = None

    def __post_init__(self) -> None:
        _check_units(self, "session", "upload_limit run_memory")


class ClusterSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # The HOST:PORT of a Ray cluster's head.
    ray_address: Annotated[str, Meta(min_length=1)] | None = None

    def address_for(self, model: ModelSettings) -> str | None:
        """Of the cluster that the model runs on. None if it runs on this machine."""
        return self.ray_address if model.replicas else None


def check_placement(name: str, model: ModelSettings, ray_address: str | None) -> None:
    if model.gpus and ray_address is None:
        raise InvalidInput(
            f"models.{name}.gpus is what a replica asks of Ray, so it needs replicas, and "
            "ray_address under [cluster]. Set them, or take it out.",
            param="gpus",
        )
    if model.memory is not None and ray_address is not None:
        raise InvalidInput(
            f"models.{name}.memory counts against this machine's memory_limit, and its replicas "
            "run on Ray. Take it out.",
            param="memory",
        )


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    server: ServerSettings = ServerSettings()
    limits: Limits = Limits()
    models: dict[str, ModelSettings] = {}
    console: ConsoleSettings = ConsoleSettings()
    cluster: ClusterSettings = ClusterSettings()

    def __post_init__(self) -> None:
        for name, model in self.models.items():
            check_placement(name, model, self.cluster.address_for(model))
