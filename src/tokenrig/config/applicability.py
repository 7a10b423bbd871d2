"""Which engine takes which of a model's settings. One that would do nothing is an error."""

import msgspec

from tokenrig.core.errors import InvalidInput

_ANY = {"source", "engine", "aliases", "fallback", "defaults", "task", "tool_format"}
_HERE = _ANY | {"memory", "idle_unload", "slots", "context", "prefix_cache", "chat_template"}
_HERE |= {"allow_token_ids"}
_LOCAL = _HERE | {
    *("weights", "cache_tokens", "batch_tokens", "threads", "step_timeout", "pooling", "truncate"),
    *("replicas", "gpus"),
}
_SCHEDULED = {"speculation"}
_LLAMA = {"gpu_layers", "mmap", "mlock", "flash_attention", "cache_type"}
_TORCH = {"device", "trust_remote_code"}
_GENERATING = {"defaults", "prefix_cache", "chat_template", "cache_tokens", "tool_format"}
_GENERATING |= _SCHEDULED
_EMBEDDING = {"pooling", "truncate", "allow_token_ids"}
_OVER_HTTP = {"timeout", "idle_timeout"}
_MANAGED = _HERE | _OVER_HTTP | {"command", "args", "env", "start_timeout", "step_timeout"}
_REMOTE = (
    _ANY
    | _OVER_HTTP
    | {"base_url", "api_key_env", "headers", "ca_bundle", "retries", "reasoning_model"}
    | {"reasoning_opened", "event_bytes"}
)

TAKES: dict[str, set[str]] = {
    "auto": _LOCAL | _SCHEDULED | _LLAMA | _TORCH,
    "native": (_LOCAL - _EMBEDDING) | _SCHEDULED,
    "llamacpp": _LOCAL | _SCHEDULED | _LLAMA,
    "transformers": _LOCAL | _SCHEDULED | _TORCH,
    "openvino": (_LOCAL - _EMBEDDING) | {"cache_type"},
    "vllm": _MANAGED | {"trust_remote_code"},
    "llama-server": _MANAGED | {"weights", "threads", "cache_tokens", "gpu_layers"},
    "openai": _REMOTE,
    "azure": _REMOTE | {"api_version"},
}


def inapplicable(settings: msgspec.Struct, engine: str) -> list[str]:
    """The settings that differ from their defaults, and that `engine` has no use for."""
    return [key for key in _changed(settings) if key not in TAKES[engine]]


def unused_by_task(settings: msgspec.Struct, *, embeds: bool) -> list[str]:
    return [key for key in _changed(settings) if key in (_GENERATING if embeds else _EMBEDDING)]


def _changed(settings: msgspec.Struct) -> list[str]:
    given = msgspec.to_builtins(settings)
    plain = type(settings)
    defaults = dict(zip(plain.__struct_fields__[::-1], plain.__struct_defaults__[::-1]))  # noqa: B905
    return [k for k in given if k in defaults and getattr(settings, k) != defaults[k]]


def check_applicable(settings: msgspec.Struct, engine: str) -> None:
    for key in inapplicable(settings, engine):
        takers = [name for name, keys in TAKES.items() if key in keys and name != "auto"]
        remedy = "Take it out, or change the engine"
        if "args" in TAKES[engine]:
            remedy = "Give the program's own flag in args"
        raise InvalidInput(
            f"{key} is a setting of {' and '.join(takers)}, and the engine is {engine}. {remedy}.",
            param=key,
        )
