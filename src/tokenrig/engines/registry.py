"""Starts a model's engine, and chooses one when the setting is `auto`.

The engines themselves are listed in `config/engine_specs.py`.
"""

import asyncio
import contextlib
import importlib
import importlib.util
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

import msgspec

from tokenrig.config.engine_specs import AUTO_ENGINES, ENGINES, EngineSpec, engine_spec
from tokenrig.config.settings import ModelSettings, check_placement
from tokenrig.core.capabilities import check_capabilities
from tokenrig.core.errors import CannotRun, InvalidInput, TokenrigError
from tokenrig.core.install_hints import install_line
from tokenrig.core.requests import Generation
from tokenrig.engines.engine import Engine, Launch
from tokenrig.engines.local import gpu
from tokenrig.engines.replicas import engine as replicas
from tokenrig.models.locate import is_local, is_local_export, locate, receipts_of, split_source
from tokenrig.models.model_kind import NO_LANGUAGE_MODEL

log = logging.getLogger("tokenrig")

T = TypeVar("T")


# The engine that `auto` prefers. It is part of the base install.
_PREFERRED = AUTO_ENGINES[0].name


def spec_of(settings: ModelSettings) -> EngineSpec:
    return engine_spec(settings.engine)


def has_extra(engine: str) -> bool:
    return all(importlib.util.find_spec(module) for module in ENGINES[engine].needs)


def candidates(name: str, settings: ModelSettings, *, here: bool = True) -> list[ModelSettings]:
    """Returns a copy of the settings for each installed engine that takes them, or raises.

    `here` is False for a model that runs on Ray, whose nodes check what they have installed.
    """
    wanted: list[str] = [settings.engine]
    if settings.engine == "auto" and is_local_export(settings.source):
        wanted = [next(spec.name for spec in ENGINES.values() if spec.file_format == "openvino")]
        settings.check_taken_by(wanted[0])
    elif settings.engine == "auto":
        wanted = [spec.name for spec in AUTO_ENGINES if not _ruled_out(settings, spec.name)]
        if not wanted:
            # The preferred engine is left out, since it takes no setting that the next lacks.
            mixed = " and ".join(_ruled_out(settings, spec.name)[0] for spec in AUTO_ENGINES[1:])
            raise InvalidInput(f"No engine takes both {mixed}, as {name} has them. Take one out.")
    if installed := [engine for engine in wanted if not here or has_extra(engine)]:
        return [msgspec.structs.replace(settings, engine=engine) for engine in installed]
    engine = wanted[0] if len(wanted) == 1 else _widest_for(settings.source)
    need = f"{name} needs the {engine} engine, which is not installed."
    if settings.engine == "auto" and ENGINES[engine].auto:
        need += f" The {_PREFERRED} engine doesn't take {_beyond_preferred(settings)}."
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
    if settings.engine != "auto" or not spec_of(choices[0]).auto:
        return await attempt(choices[0])
    if lacking := _beyond_preferred(settings):
        log.info("%s: not for %s (it doesn't take %s)", name, _PREFERRED, lacking)
    refusals: dict[str, CannotRun] = {}
    async with contextlib.aclosing(_gpu_first(name, choices, here=here)) as ordered:
        async for choice in ordered:
            try:
                return await attempt(choice)
            except CannotRun as error:
                # If a task is set, a later engine may be able to run a part of such a model.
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
    spec = spec_of(launch.settings)
    try:
        check_capabilities(Generation((), launch.settings.defaults), spec.name, spec.capabilities)
    except InvalidInput as error:
        raise InvalidInput(f"In the defaults of {launch.name}: {error.message}") from None
    if not spec.local:
        # aiohttp takes 0.2 s to import, and every stream would stall for that long.
        await asyncio.to_thread(importlib.import_module, spec.module)
    module = importlib.import_module(spec.module)
    if launch.settings.replicas:
        return await replicas.start(launch, module.start)
    engine: Engine = await module.start(launch)
    return engine


async def _gpu_first(
    name: str, choices: list[ModelSettings], *, here: bool
) -> AsyncGenerator[ModelSettings]:
    """Yields the engines that would use a GPU, and then the others.

    Probing is slow, so an engine is probed only once those before it have failed.
    """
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
    engine, spec = choice.engine, spec_of(choice)
    if not (gpu.may_use_gpu(engine) if here else spec.gpu and choice.gpus):
        return False
    if spec.file_format != "gguf" and await asyncio.to_thread(_is_gguf, choice.source):
        return False
    return not here or await gpu.uses_gpu(engine)


def _explain(settings: ModelSettings, refusals: dict[str, CannotRun]) -> CannotRun:
    """Picks the error with the best remedy, when every candidate has refused the model."""
    first = refusals.get(_PREFERRED) or next(iter(refusals.values()))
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
    """Returns the engine that runs the most models of the source's file format."""
    file_format = "gguf" if _is_gguf(source) else "safetensors"
    return next(spec.name for spec in reversed(AUTO_ENGINES) if spec.file_format == file_format)


def _is_gguf(source: str) -> bool:
    """It doesn't use the network, so a repository that isn't downloaded is judged by its name."""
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
    spec, found = ENGINES[engine], settings.not_taken_by(engine)
    if settings.weights in spec.unsupported_weights:
        found.append(f"weights = {settings.weights}")
    if settings.task == "embed" and not spec.embeds:
        found.append("task = embed")
    return found


def _beyond_preferred(settings: ModelSettings) -> str:
    return " or ".join(_ruled_out(settings, _PREFERRED))
