"""What a request leaves out comes from the configuration, and then from the model's own files."""

import logging

import msgspec

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.config.engine_specs import ENGINES
from tokenrig.config.settings import ModelSettings
from tokenrig.core.capabilities import supported_sampling
from tokenrig.core.requests import Conversation, Generation, Sampling
from tokenrig.engines.registry import spec_of

log = logging.getLogger("tokenrig")

_TEXT_COMPLETION = Sampling(max_tokens=16)


def model_defaults(settings: ModelSettings, info: EngineInfo | None) -> Sampling:
    """Until the model is loaded, only the configured ones are known."""
    return settings.defaults if info is None else settings.defaults.over(_usable(info))


def with_defaults(request: Generation, settings: ModelSettings, info: EngineInfo) -> Generation:
    sampling = request.sampling.over(model_defaults(settings, info))
    if not (isinstance(request.prompts[0], Conversation) or spec_of(settings).remote):
        sampling = sampling.over(_TEXT_COMPLETION)
    return msgspec.structs.replace(request, sampling=sampling)


def log_defaults(name: str, settings: ModelSettings, info: EngineInfo) -> None:
    usable, configured = _given(_usable(info)), _given(settings.defaults)
    advised = {k: v for k, v in _given(info.advised_sampling).items() if k not in configured}
    if used := [f"{key} = {value:g}" for key, value in advised.items() if key in usable]:
        log.info("%s: sampling defaults from the model's files: %s", name, ", ".join(used))
    lacked = [f"{key} = {value:g}" for key, value in advised.items() if key not in usable]
    if skipped := ", ".join([*lacked, *info.skipped_sampling]):
        log.warning("%s: %s can't use these from the model's files: %s", name, info.name, skipped)


def _usable(info: EngineInfo) -> Sampling:
    offered = ENGINES[info.name].capabilities if info.name in ENGINES else ()
    return supported_sampling(info.advised_sampling, offered)


def _given(sampling: Sampling) -> dict[str, float]:
    return dict(msgspec.to_builtins(sampling))
