"""Models that this process runs, on the same runtime as a server's."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.client.backend import USUAL_CONCURRENCY, Model
from tokenrig.config.file import checked, load_settings
from tokenrig.config.settings import ModelSettings, Settings
from tokenrig.config.values import typed_path
from tokenrig.core.errors import InvalidInput, ModelNotFound, TokenrigError
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Embedding, Generation
from tokenrig.engines.engine import EventStream
from tokenrig.engines.registry import spec_of
from tokenrig.protocol.chat import ChatRequest
from tokenrig.runtime.model_registry import ModelRegistry
from tokenrig.runtime.models_file import added_models
from tokenrig.runtime.runtime import Runtime

log = logging.getLogger("tokenrig")

Config = str | os.PathLike[str] | Mapping[str, Any]

_SETTINGS_THAT_CHANGE_REPLIES = ("source", "engine", "weights", "defaults", "chat_template")


def read_config(config: Config | None) -> Settings:
    if config is None:
        return Settings()
    if isinstance(config, str | os.PathLike):
        return load_settings(typed_path(os.fspath(config)))
    if not isinstance(config, Mapping):
        raise InvalidInput("config must be the path of a tokenrig.toml, or a dict of its tables.")
    tables = plain_settings(config)
    if isinstance(models := tables.get("models"), dict):
        tables["models"] = {k: checked(v, ModelSettings, f"models.{k}.") for k, v in models.items()}
    return checked(tables, Settings)


def plain_settings(table: Any) -> Any:
    """As TOML would give them: paths are texts, and what is `None` is left out."""
    if isinstance(table, Mapping):
        return {key: plain_settings(value) for key, value in table.items() if value is not None}
    return os.fspath(table) if isinstance(table, os.PathLike) else table


class InProcess:
    def __init__(self, settings: Settings) -> None:
        self.limits = settings.limits
        self._settings = settings
        self._runtime = Runtime(settings)
        self._registry = self._runtime.model_registry
        self._warned: set[str] = set()

    def afresh(self) -> "InProcess":
        fresh = InProcess(self._settings)
        for name, settings in self._registry.models.items():
            fresh._registry.put(name, settings)
        return fresh

    async def generate(self, model: str, request: Generation) -> EventStream:
        name = await self._ready(model, request.extra)
        return await self._runtime.generate(name, request)

    async def embed(self, model: str, request: Embedding) -> Vectors:
        name = await self._ready(model, request.extra)
        return (await self._runtime.embed(name, request, trusts_ids=True))[1]

    async def concurrency(self, model: str, wanted: int | None) -> int:
        name = self._name(model)
        settings = self._registry.settings(name)
        if spec_of(settings).remote:
            return wanted or USUAL_CONCURRENCY
        slots = settings.slots * settings.workers
        if not settings.fallback:
            slots = (await self._runtime.load(name)).slots or slots
        # As many wait as run, so that a slot is never empty.
        return min(wanted or 2 * slots, slots + self.limits.waiting_requests)

    async def identity(self, model: str) -> dict[str, Any]:
        table = msgspec.to_builtins(self._registry.settings(self._name(model)))
        return {
            key: table[key]
            for key in _SETTINGS_THAT_CHANGE_REPLIES
            if table.get(key, model) != model
        }

    async def load(self, model: str, settings: Mapping[str, object]) -> EngineInfo:
        name = self._name(model)
        wanted = before = self._registry.settings(name)
        if settings:
            table = msgspec.to_builtins(self._original(name)) | {"source": before.source}
            wanted = checked(table | dict(settings), ModelSettings)
        if wanted == before:
            return await self._runtime.load(name)
        # Building a registry validates the fallbacks and aliases.
        ModelRegistry({**self._registry.models, name: wanted})
        self._registry.put(name, wanted)
        self._runtime.dismiss(name)
        try:
            return await self._runtime.load(name)
        except TokenrigError:
            # Restore the settings, unless another call has changed them or is loading with them.
            unloaded = self._runtime.status(name).state in ("unloaded", "unloading")
            if unloaded and self._registry.models[name] is wanted:
                self._registry.put(name, before)
            raise

    async def unload(self, model: str) -> None:
        if model not in self._registry and model not in added_models():
            raise ModelNotFound(
                f"This client has no model {model!r}. models() lists its models.", param="model"
            )
        await self._runtime.unload(self._name(model))

    async def models(self) -> list[Model]:
        found, added = [], added_models()
        for name in added:
            self._name(name)
        for name, settings in self._registry.models.items():
            status = self._runtime.status(name)
            # A name that was only ever a typing error is not a model.
            if name in self._settings.models or name in added or status.history.loads:
                context = settings.context if status.info is None else status.info.context
                aliases, loaded = settings.aliases, status.state == "loaded"
                found.append(Model(id=name, aliases=aliases, loaded=loaded, context=context))
        return found

    async def close(self) -> None:
        await self._runtime.close()

    def _original(self, name: str) -> ModelSettings:
        """Its settings before any `load` changed them."""
        return self._settings.models.get(name) or added_models().get(name) or ModelSettings(name)

    def _name(self, model: str) -> str:
        if model not in self._registry:
            self._registry.put(model, self._original(model))
        return self._registry.resolve(model)

    async def _ready(self, model: str, extra: Mapping[str, object]) -> str:
        name = self._name(model)
        if not spec_of(self._registry.settings(name)).remote:
            unknown = extra.keys() - ChatRequest.hints - set(ChatRequest.__struct_fields__)
            for field in sorted(unknown - self._warned):
                self._warned.add(field)
                log.warning("%r in 'extra' has no effect: only openai and azure pass it on.", field)
        if name not in self._settings.models:
            # Inside a request, a failed load would be a 503. Loading first reports a wrong name
            # as the caller's mistake.
            await self._runtime.load(name)
        return name
