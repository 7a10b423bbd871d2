"""The table of engines, and how `auto` chooses among them."""

import asyncio
import contextlib
import importlib
import importlib.util
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec

from tokenrig.config.applicability import check_applicable, inapplicable
from tokenrig.config.settings import ModelSettings, check_placement
from tokenrig.core.errors import CannotRun, InvalidInput, TokenrigError
from tokenrig.core.extras import install_line
from tokenrig.engines.engine import Engine, Launch
from tokenrig.engines.local import gpu
from tokenrig.engines.replicas import engine as replicas
from tokenrig.models.locate import is_local, is_local_export, locate, receipts_of, split_source
from tokenrig.models.model_kind import NO_LANGUAGE_MODEL

log = logging.getLogger("tokenrig")

T = TypeVar("T")


@dataclass(frozen=True)
class EngineSpec:
    # It has `async def start(launch: Launch) -> Engine`, and is imported when first needed.
    module: str
    capabilities: frozenset[str] = frozenset()
    # What its extra installs. The extra has the engine's name.
    needs: tuple[str, ...] = ()
    # What it runs, unless `command` says otherwise.
    program: str | None = None
    # Whether it computes in a worker of ours.
    local: bool = False
    remote: bool = False


_PIPELINE = frozenset({"tools", "reasoning_effort"})
_ECHO = frozenset({"echo"})
_LOCAL = (_PIPELINE | _ECHO) | frozenset(
    {"response_format", "enforced_calls", "logit_bias", "top_logprobs", "repetition_penalty"}
)
_MANAGED = _LOCAL | frozenset({"media"})
_REMOTE = _MANAGED | frozenset({"verbosity", "suffix", "media_urls"})
_TORCH = ("torch", "transformers", "sentence_transformers")

ENGINES = {
    "native": EngineSpec("local.engine", _LOCAL, local=True),
    "llamacpp": EngineSpec("local.engine", _LOCAL, needs=("llama_cpp",), local=True),
    "transformers": EngineSpec("local.engine", _LOCAL, needs=_TORCH, local=True),
    "openvino": EngineSpec("openvino.engine", _PIPELINE, needs=("openvino_genai",), local=True),
    "vllm": EngineSpec("managed.engine", _MANAGED, program="vllm"),
    "llama-server": EngineSpec("managed.engine", _MANAGED - _ECHO, program="llama-server"),
    "openai": EngineSpec("remote.engine", _REMOTE, remote=True),
    "azure": EngineSpec("remote.engine", _REMOTE, remote=True),
}
# What `auto` tries on a CPU, in this order.
_AUTO = ("native", "llamacpp", "transformers")


def spec_of(settings: ModelSettings) -> EngineSpec:
    """The engines among which `auto` chooses are alike in all that is asked before a load."""
    return ENGINES[_AUTO[0] if settings.engine == "auto" else settings.engine]


def has_extra(engine: str) -> bool:
    return all(importlib.util.find_spec(module) for module in ENGINES[engine].needs)


def candidates(name: str, settings: ModelSettings, *, here: bool = True) -> list[ModelSettings]:
    """The settings with each engine that takes them and is installed. Never empty.

    Unless the model runs `here`, what is installed is for its nodes to say.
    """
    wanted: list[str] = [settings.engine]
    if settings.engine == "auto" and is_local_export(settings.source):
        check_applicable(settings, "openvino")
        wanted = ["openvino"]
    elif settings.engine == "auto":
        wanted = [engine for engine in _AUTO if not _ruled_out(settings, engine)]
        if not wanted:
            # native takes nothing that llamacpp doesn't.
            mixed = " and ".join(_ruled_out(settings, engine)[0] for engine in _AUTO[1:])
            raise InvalidInput(f"No engine takes both {mixed}, as {name} has them. Take one out.")
    if installed := [engine for engine in wanted if not here or has_extra(engine)]:
        return [msgspec.structs.replace(settings, engine=engine) for engine in installed]
    engine = wanted[0] if len(wanted) == 1 else _widest_for(settings.source)
    need = f"{name} needs the {engine} engine, which is not installed."
    if settings.engine == "auto" and engine in _AUTO:
        need += f" The native engine doesn't take {_beyond_native(settings)}."
    raise InvalidInput(f"{need} {install_line(engine)}")


async def first_to_succeed(
    name: str,
    settings: ModelSettings,
    attempt: Callable[[ModelSettings], Awaitable[T]],
    *,
    here: bool = True,
) -> T:
    """Gives `attempt` each candidate in turn, for as long as it raises `CannotRun`."""
    choices = candidates(name, settings, here=here)
    if settings.engine != "auto" or choices[0].engine not in _AUTO:
        return await attempt(choices[0])
    if _ruled_out(settings, "native"):
        log.info("%s: not for native (it doesn't take %s)", name, _beyond_native(settings))
    refusals: dict[str, CannotRun] = {}
    async with contextlib.aclosing(_gpu_first(name, choices, here=here)) as ordered:
        async for choice in ordered:
            try:
                return await attempt(choice)
            except CannotRun as error:
                # With a task, the widest engine can make use of part of such a model.
                if error.code == NO_LANGUAGE_MODEL and settings.task is None:
                    raise
                refusals[choice.engine] = error
                if len(refusals) < len(choices):
                    cause = error.message.partition(". ")[0]
                    log.info("%s: not for %s (%s)", name, choice.engine, cause)
    raise await asyncio.to_thread(_explain, settings, refusals)


async def start_engine(launch: Launch) -> Engine:
    check_placement(launch.name, launch.settings, launch.ray_address)
    return await first_to_succeed(
        launch.name,
        launch.settings,
        lambda settings: _start(replace(launch, settings=settings)),
        here=launch.ray_address is None,
    )


async def _start(launch: Launch) -> Engine:
    kind = spec_of(launch.settings)
    name = f"tokenrig.engines.{kind.module}"
    if not kind.local:
        # aiohttp takes 0.2 s to import, for which every stream would stall.
        await asyncio.to_thread(importlib.import_module, name)
    module = importlib.import_module(name)
    if launch.settings.replicas:
        return await replicas.start(launch, module.start)
    engine: Engine = await module.start(launch)
    return engine


async def _gpu_first(
    name: str, choices: list[ModelSettings], *, here: bool
) -> AsyncGenerator[ModelSettings]:
    """An engine is asked about the GPU only when those before it have failed, as that is slow."""
    on_cpu = []
    for choice in choices:
        if len(choices) > 1 and await _would_use_gpu(choice, here=here):
            log.info("%s: trying %s, which can use the GPU", name, choice.engine)
            yield choice
        else:
            on_cpu.append(choice)
    for choice in on_cpu:
        yield choice


async def _would_use_gpu(choice: ModelSettings, *, here: bool) -> bool:
    engine = choice.engine
    if not (gpu.may_use_gpu(engine) if here else engine != "native" and choice.gpus):
        return False
    if engine == "transformers" and await asyncio.to_thread(_is_gguf, choice.source):
        return False
    return not here or await gpu.uses_gpu(engine)


def _explain(settings: ModelSettings, refusals: dict[str, CannotRun]) -> CannotRun:
    """The one error to show when every candidate has refused: that with the best remedy."""
    first = refusals.get("native") or next(iter(refusals.values()))
    if first.code == "no_compiler":
        return first
    widest = _widest_for(settings.source)
    if widest in refusals:
        return refusals[widest]
    if _ruled_out(settings, widest):
        return first
    remedy = f"The {widest} engine runs more models. {install_line(widest)}"
    return CannotRun(f"{first.message} {remedy}", param=first.param, code=first.code)


def _widest_for(source: str) -> str:
    """The engine that runs the most models of this format."""
    return "llamacpp" if _is_gguf(source) else "transformers"


def _is_gguf(source: str) -> bool:
    """Without the network, so a repository that was never downloaded is judged by its name."""
    name, selector = split_source(source)
    if is_local(source):
        with contextlib.suppress(TokenrigError, OSError):
            return locate(source).is_gguf
        return False
    if receipts := receipts_of(source):
        return any(located.is_gguf for located in receipts.values())
    return selector is not None or "gguf" in name.lower()


def _ruled_out(settings: ModelSettings, engine: str) -> list[str]:
    """The settings that keep `auto` from choosing `engine`."""
    found = inapplicable(settings, engine)
    if settings.weights in (("q8_0", "q4_0") if engine == "transformers" else ("f32",)):
        found.append(f"weights = {settings.weights}")
    if engine == "native" and settings.task == "embed":
        found.append("task = embed")
    return found


def _beyond_native(settings: ModelSettings) -> str:
    return " or ".join(_ruled_out(settings, "native"))
