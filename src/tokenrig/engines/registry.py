"""The table of engines."""

import asyncio
import importlib
import importlib.util
import logging
from dataclasses import dataclass, replace

import msgspec

from tokenrig.config.applicability import check_applicable, inapplicable
from tokenrig.config.settings import ModelSettings, check_placement
from tokenrig.core.capabilities import Capability
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.core.extras import install_line
from tokenrig.engines.engine import Engine, Launch
from tokenrig.engines.replicas import engine as replicas
from tokenrig.models.locate import is_local_export

log = logging.getLogger("tokenrig")


@dataclass(frozen=True)
class Kind:
    # It has `async def start(launch: Launch) -> Engine`, and is imported when first needed.
    module: str
    capabilities: frozenset[Capability] = frozenset()
    # What its extra installs. The extra has the engine's name.
    needs: tuple[str, ...] = ()
    # What it runs, unless `command` says otherwise.
    program: str | None = None
    # Whether it computes in a worker of ours.
    local: bool = False
    remote: bool = False


_PIPELINE = frozenset[Capability]({"tools", "reasoning_effort"})
_ECHO = frozenset[Capability]({"echo"})
_LOCAL = (_PIPELINE | _ECHO) | frozenset[Capability](
    {"response_format", "enforced_calls", "logit_bias", "top_logprobs", "repetition_penalty"}
)
_MANAGED = _LOCAL | frozenset[Capability]({"media"})
_REMOTE = _MANAGED | frozenset[Capability]({"verbosity", "suffix", "media_urls"})
_TORCH = ("torch", "transformers", "sentence_transformers")

ENGINES = {
    "llamacpp": Kind("local.engine", _LOCAL, needs=("llama_cpp", "gguf"), local=True),
    "transformers": Kind("local.engine", _LOCAL, needs=_TORCH, local=True),
    "openvino": Kind("openvino.engine", _PIPELINE, needs=("openvino_genai",), local=True),
    "vllm": Kind("managed.engine", _MANAGED, program="vllm"),
    "llama-server": Kind("managed.engine", _MANAGED - _ECHO, program="llama-server"),
    "openai": Kind("remote.engine", _REMOTE, remote=True),
    "azure": Kind("remote.engine", _REMOTE, remote=True),
}
_AUTO = ("llamacpp", "transformers")


def kind_of(settings: ModelSettings) -> Kind:
    """The engines among which `auto` chooses are alike in all that is asked before a load."""
    return ENGINES[_AUTO[0] if settings.engine == "auto" else settings.engine]


def has_extra(engine: str) -> bool:
    return all(importlib.util.find_spec(module) for module in ENGINES[engine].needs)


def candidates(name: str, settings: ModelSettings, *, here: bool = True) -> list[ModelSettings]:
    """The settings with each engine to try in turn. Never empty.

    Unless the model runs `here`, what is installed is for its nodes to say.
    """
    wanted: list[str] = [settings.engine]
    if settings.engine == "auto" and is_local_export(settings.source):
        check_applicable(settings, "openvino")
        wanted = ["openvino"]
    elif settings.engine == "auto":
        wanted = [engine for engine in _AUTO if not _ruled_out(settings, engine)]
        if not wanted:
            mixed = " and ".join(_ruled_out(settings, engine)[0] for engine in _AUTO)
            raise InvalidInput(f"No engine takes both {mixed}, as {name} has them. Take one out.")
    if installed := [engine for engine in wanted if not here or has_extra(engine)]:
        return [msgspec.structs.replace(settings, engine=engine) for engine in installed]
    raise InvalidInput(
        f"{name} needs the {wanted[0]} engine, which is not installed. {install_line(wanted[0])}"
    )


async def start_engine(launch: Launch) -> Engine:
    check_placement(launch.name, launch.settings, launch.ray_address)
    here = launch.ray_address is None
    *first, last = candidates(launch.name, launch.settings, here=here)
    for settings in first:
        try:
            return await _start(replace(launch, settings=settings))
        except CannotRun as error:
            cause = error.message.partition(". ")[0]
            log.info("%s: not for %s (%s)", launch.name, settings.engine, cause)
    try:
        return await _start(replace(launch, settings=last))
    except CannotRun as error:
        chosen = launch.settings.engine == "auto" and last.engine in _AUTO
        if chosen and here and not has_extra(_AUTO[-1]):
            remedy = f"The {_AUTO[-1]} engine runs more models. {install_line(_AUTO[-1])}"
            raise CannotRun(f"{error.message} {remedy}") from None
        raise


async def _start(launch: Launch) -> Engine:
    kind = kind_of(launch.settings)
    name = f"tokenrig.engines.{kind.module}"
    if not kind.local:
        # aiohttp takes 0.2 s to import, for which every stream would stall.
        await asyncio.to_thread(importlib.import_module, name)
    module = importlib.import_module(name)
    if launch.settings.replicas:
        return await replicas.start(launch, module.start)
    engine: Engine = await module.start(launch)
    return engine


def _ruled_out(settings: ModelSettings, engine: str) -> list[str]:
    foreign = {"llamacpp": ("f32",), "transformers": ("q8_0", "q4_0")}[engine]
    weights = [f"weights = {settings.weights}"] if settings.weights in foreign else []
    return inapplicable(settings, engine) + weights
