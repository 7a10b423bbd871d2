"""The shape of `tokenrig.toml`. Command-line options fill in the same structures."""

import ipaddress
from typing import Annotated, Literal, get_type_hints

import msgspec
from msgspec import Meta

from tokenrig.config.engine_specs import AUTO_ENGINES, ENGINES, EngineKind, EngineName
from tokenrig.config.values import read_duration, read_size
from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Sampling
from tokenrig.protocol.sse import MAX_EVENT_BYTES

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
_Threads = Annotated[int, Meta(ge=1, le=512)]
_Layers = Annotated[int, Meta(ge=0, le=2**16)]
_Replicas = Annotated[int, Meta(ge=1, le=1024)]
_Pooling = Literal["mean", "cls", "last"]
_CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]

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


class TakenBy:
    """Declares which engines take a setting. With any other engine, the setting is an error.

    Each of `engines` is an engine's name, a kind of engine, or "all". If there is a `task`, the
    setting has an effect only on models with that task.
    """

    def __init__(
        self, *engines: EngineName | EngineKind | Literal["all"], task: Task | None = None
    ) -> None:
        self.engines = [
            name for name, spec in ENGINES.items() if {"all", spec.kind, name}.intersection(engines)
        ]
        self.task = task


class ModelSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One `[models.NAME]` table. Each field's annotation ends with the engines that take it."""

    source: Annotated[str, Meta(min_length=1), TakenBy("all")]
    engine: Annotated[EngineName, TakenBy("all")] = "auto"
    aliases: Annotated[tuple[str, ...], TakenBy("all")] = ()
    fallback: Annotated[tuple[str, ...], TakenBy("all")] = ()
    defaults: Annotated[Sampling, TakenBy("all", task="generate")] = Sampling()
    # If None, the task is detected from the model's files.
    task: Annotated[Task | None, TakenBy("all")] = None
    tool_format: Annotated[ToolFormat, TakenBy("all", task="generate")] = "auto"
    # What to count against the server's memory_limit, in place of an estimate.
    memory: Annotated[Size | None, TakenBy("local", "managed")] = None
    idle_unload: Annotated[Duration | None, TakenBy("local", "managed")] = None

    weights: Annotated[Weights | None, TakenBy("local", "llama-server")] = None
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS), TakenBy("local", "managed")] = 32
    context: Annotated[Tokens | None, TakenBy("local", "managed")] = None
    cache_tokens: Annotated[Tokens | None, TakenBy("local", "llama-server", task="generate")] = None
    batch_tokens: Annotated[int, Meta(ge=1, le=2**16), TakenBy("local")] = 512
    threads: Annotated[_Threads | None, TakenBy("local", "llama-server")] = None
    prefix_cache: Annotated[bool, TakenBy("local", "managed", task="generate")] = True
    chat_template: Annotated[str | None, TakenBy("local", "managed", task="generate")] = None
    step_timeout: Annotated[Duration, TakenBy("local", "managed")] = 120
    pooling: Annotated[_Pooling | None, TakenBy("llamacpp", "transformers", task="embed")] = None
    # Whether a text that is too long to embed is cut, instead of refused.
    truncate: Annotated[bool, TakenBy("llamacpp", "transformers", task="embed")] = False
    # Whether clients may send token ids to embed. Many send the ids of another model's tokenizer,
    # and that can't be detected.
    allow_token_ids: Annotated[
        bool, TakenBy("llamacpp", "transformers", "managed", task="embed")
    ] = False

    gpu_layers: Annotated[_Layers | None, TakenBy("llamacpp", "llama-server")] = None
    mmap: Annotated[bool | None, TakenBy("llamacpp")] = None
    mlock: Annotated[bool, TakenBy("llamacpp")] = False
    flash_attention: Annotated[bool | None, TakenBy("llamacpp")] = None
    cache_type: Annotated[_CacheType, TakenBy("llamacpp", "openvino")] = "f16"

    device: Annotated[str | None, TakenBy("transformers")] = None
    trust_remote_code: Annotated[bool, TakenBy("transformers", "vllm")] = False

    command: Annotated[tuple[str, ...], TakenBy("managed")] = ()
    args: Annotated[tuple[str, ...], TakenBy("managed")] = ()
    env: Annotated[dict[str, str], TakenBy("managed")] = {}
    start_timeout: Annotated[Duration, TakenBy("managed")] = 600

    base_url: Annotated[str | None, TakenBy("remote")] = None
    api_key_env: Annotated[str | None, TakenBy("remote")] = None
    api_version: Annotated[str | None, TakenBy("azure")] = None
    headers: Annotated[dict[str, str], TakenBy("remote")] = {}
    ca_bundle: Annotated[str | None, TakenBy("remote")] = None
    retries: Annotated[int, Meta(ge=0, le=20), TakenBy("remote")] = 2
    timeout: Annotated[Duration, TakenBy("managed", "remote")] = 600
    idle_timeout: Annotated[Duration, TakenBy("managed", "remote")] = 120
    reasoning_model: Annotated[bool | None, TakenBy("remote")] = None
    # With a tool_format: whether the remote's template ends its prompts inside the reasoning.
    reasoning_opened: Annotated[bool, TakenBy("remote")] = False

    speculation: Annotated[bool, TakenBy("native", "llamacpp", "transformers", task="generate")] = (
        False
    )

    # With a ray_address, any number, even 1, puts the model on the cluster.
    replicas: Annotated[_Replicas | None, TakenBy("local")] = None
    # What each replica asks of Ray, besides a CPU for each of its threads.
    gpus: Annotated[float, Meta(ge=0, le=64), TakenBy("local")] = 0

    # The size limit for one event of a remote's stream.
    event_bytes: Annotated[int, Meta(ge=1, le=2**31), TakenBy("remote")] = MAX_EVENT_BYTES

    def __post_init__(self) -> None:
        _check_units(self, "idle_unload step_timeout start_timeout timeout idle_timeout", "memory")
        self.check_taken_by(self.engine)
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

    def not_taken_by(self, engine: str) -> list[str]:
        """Returns the settings that differ from their defaults, and that `engine` doesn't take."""
        return [key for key in self._changed() if key not in ENGINE_SETTINGS[engine]]

    def check_taken_by(self, engine: str) -> None:
        for key in self.not_taken_by(engine):
            takers = " and ".join(_TAKEN_BY[key].engines)
            remedy = "Take it out, or change the engine"
            if "args" in ENGINE_SETTINGS[engine]:
                remedy = "Give the program's own flag in args"
            raise InvalidInput(
                f"{key} is a setting of {takers}, and the engine is {engine}. {remedy}.", param=key
            )

    def unused_for(self, task: Task) -> list[str]:
        """Returns the settings that differ from their defaults, and have no effect on `task`."""
        return [key for key in self._changed() if _TAKEN_BY[key].task not in (None, task)]

    def _changed(self) -> list[str]:
        return [key for key, default in _DEFAULTS.items() if getattr(self, key) != default]


_DEFAULTS = {
    field.name: field.default_factory() if callable(field.default_factory) else field.default
    for field in msgspec.structs.fields(ModelSettings)
    if not field.required
}
_TAKEN_BY: dict[str, TakenBy] = {
    key: hint.__metadata__[-1]
    for key, hint in get_type_hints(ModelSettings, include_extras=True).items()
}

# The names of the settings that each engine takes. `auto` takes those of all its candidates.
ENGINE_SETTINGS = {
    name: {key for key, taken_by in _TAKEN_BY.items() if name in taken_by.engines}
    for name in ENGINES
}
ENGINE_SETTINGS["auto"] = {key for spec in AUTO_ENGINES for key in ENGINE_SETTINGS[spec.name]}


class ServerSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    # The addresses or networks of reverse proxies that are trusted to report a caller's address.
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
    # The limit for all of one run's processes together. By default, runs share half of the
    # machine's memory.
    run_memory: Size | None = None
    # Where people reach the console, for the links in notifications.
    url: str | None = None

    def __post_init__(self) -> None:
        _check_units(self, "session", "upload_limit run_memory")


class ClusterSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # The HOST:PORT of a Ray cluster's head.
    ray_address: Annotated[str, Meta(min_length=1)] | None = None

    def address_for(self, model: ModelSettings) -> str | None:
        """Returns the address of the model's cluster, or None if it runs on this machine."""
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
