"""The shape of `tokenrig.toml`. Command-line options fill in the same structures."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.limits import Limits
from tokenrig.core.requests import Sampling

Weights = Literal["f16", "bf16", "q8_0", "q4_0"]
Tokens = Annotated[int, Meta(ge=16, le=2**24)]

# llama.cpp's limit on the sequences in one context.
MAX_SLOTS = 256


class ModelSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: Annotated[str, Meta(min_length=1)]
    engine: Literal["auto", "llamacpp"] = "auto"
    weights: Weights | None = None
    aliases: tuple[str, ...] = ()
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] = 32
    context: Tokens | None = None
    cache_tokens: Tokens | None = None
    batch_tokens: Annotated[int, Meta(ge=1, le=2**16)] = 512
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    gpu_layers: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    mmap: bool | None = None
    flash_attention: bool | None = None
    cache_type: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] = "f16"
    prefix_cache: bool = True
    chat_template: str | None = None
    step_timeout: Annotated[float, Meta(gt=0)] = 120
    defaults: Sampling = Sampling()


class ServerSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    keepalive: Annotated[float, Meta(gt=0, le=3600)] = 15


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    server: ServerSettings = ServerSettings()
    limits: Limits = Limits()
    models: dict[str, ModelSettings] = {}
