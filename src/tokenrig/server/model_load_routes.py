"""The routes that load and unload models. cortex.cpp has two sets, with different statuses."""

import asyncio
import logging
import os
from collections.abc import Mapping

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tokenrig.config.file import checked
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Conflict, InvalidInput, TokenrigError, error_with_status
from tokenrig.engines.local.gpu import uses_gpu
from tokenrig.models.locate import anchored
from tokenrig.protocol.body import Decoded
from tokenrig.protocol.cortex import LOAD_FAILED, Done, LoadRequest, ModelBody, UnloadRequest
from tokenrig.runtime.model_admin import ModelAdmin
from tokenrig.server.body_reader import BodyReader
from tokenrig.server.endpoint import Endpoint
from tokenrig.server.model_add_routes import model_at, refuse_settings, unread
from tokenrig.server.responses import json_response

log = logging.getLogger("tokenrig")

Parameters = Mapping[str, tuple[str, object]]

_IN_SERVICE = ("loading", "loaded")
_TEMPLATES = {"prompt_template", "system_prompt", "user_prompt", "ai_prompt"}
_NO_GPU = "ngl has no effect: it needs the llamacpp engine, in a build that sees a GPU."


class ModelLoadRoutes:
    """A handler runs to its end even if its client leaves, so a failed load is always undone."""

    def __init__(self, model_admin: ModelAdmin, reader: BodyReader) -> None:
        self._model_admin = model_admin
        self._runtime = model_admin.runtime
        self._model_registry = model_admin.runtime.model_registry
        self._read = reader.read
        self._gpu: asyncio.Task[bool] | None = None

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/v1/models/start", self.start_model, Done, LoadRequest),
            Endpoint("/v1/models/stop", self.stop_model, Done, ModelBody),
            Endpoint("/inferences/server/loadmodel", self.load_model, Done, LoadRequest),
            Endpoint("/inferences/server/unloadmodel", self.unload_model, Done, UnloadRequest),
        ]

    async def start_model(self, request: Request) -> Response:
        """Load a model, unless it is loaded."""
        body, extra = await self._read_load(request)
        return await self._load(body, extra, failure=400)

    async def load_model(self, request: Request) -> Response:
        """Load a model. Answer 409 if it is loaded."""
        body, extra = await self._read_load(request)
        if self._state(body.model) not in _IN_SERVICE:
            return await self._load(body, extra, failure=500)
        # Whoever hears that it is loaded will use it at once.
        await self._wait_for(self._model_registry.resolve(body.model), failure=500)
        raise Conflict(f"{body.model} is already loaded.", param="model")

    async def stop_model(self, request: Request) -> Response:
        """Unload a model once its requests have ended, unless it is unloaded."""
        body, _ = await self._read(request, ModelBody)
        return await self._unload(self._resolve(body.model, failure=400))

    async def unload_model(self, request: Request) -> Response:
        """Unload a model once its requests have ended. Answer 409 if it is not loaded."""
        body, _ = await self._read(request, UnloadRequest)
        if self._state(body.name()) not in _IN_SERVICE:
            raise Conflict(f"{body.name()} is not loaded.", param="model")
        return await self._unload(self._model_registry.resolve(body.name()))

    async def _read_load(self, request: Request) -> Decoded[LoadRequest]:
        """Does all the waiting that comes before a load, so that its checks stay true."""
        decoded = await self._read(request, LoadRequest)
        refuse_settings(decoded.extra)
        if decoded.body.ngl is not None:
            self._gpu = self._gpu or asyncio.create_task(uses_gpu("llamacpp"))
            await self._gpu
        return decoded

    def _state(self, name: str) -> str | None:
        known = name in self._model_registry
        return self._runtime.status(self._model_registry.resolve(name)).state if known else None

    def _resolve(self, name: str, *, failure: int) -> str:
        try:
            return self._model_registry.resolve(name)
        except InvalidInput as error:
            raise error_with_status(
                failure, error.message, param="model", code=error.code
            ) from None

    async def _unload(self, name: str) -> Response:
        self._model_registry.put(name, self._model_admin.entries[name].settings)
        was_loaded = await self._runtime.unload(name)
        return json_response(Done(f"{name} {'is unloaded' if was_loaded else 'was not loaded'}."))

    async def _load(self, body: LoadRequest, extra: dict[str, object], failure: int) -> Response:
        warnings = unread(extra.keys() - _TEMPLATES, body)
        if templates := sorted(extra.keys() & _TEMPLATES):
            warnings.append(f"The model's own chat template is used, not {', '.join(templates)}.")
        name, is_new = self._enter(body, failure)
        entry, before = self._model_admin.entries[name], self._model_registry.models[name]
        parameters = self._parameters(body, entry.settings)
        if (body.ngl or 0) > 0 and "gpu_layers" not in parameters:
            warnings.append(_NO_GPU)
        wanted = _with(parameters, entry.settings)
        if self._state(name) in _IN_SERVICE:
            if differing := _differing(parameters, wanted, before):
                warnings.append(
                    f"{name} keeps the {differing} that it was loaded with. Unload it first."
                )
            await self._wait_for(name, failure)
            return _done(name, "is already loaded", warnings)
        self._model_registry.put(name, wanted)
        try:
            await self._wait_for(name, failure)
        except TokenrigError:
            # Unless it has been deleted, or started anew, meanwhile.
            if (
                self._model_admin.entries.get(name) is entry
                and self._state(name) not in _IN_SERVICE
            ):
                if is_new:
                    self._model_admin.withdraw(name)
                elif self._model_registry.models[name] is wanted:
                    self._model_registry.put(name, before)
            raise
        return _done(name, "is loaded", warnings)

    def _parameters(self, body: LoadRequest, settings: ModelSettings) -> Parameters:
        """`ngl` is an upper bound that clients send whatever the machine. So without a GPU it must
        neither fail a load nor keep `auto` from choosing native."""
        parameters, engine = body.settings(), settings.engine
        has_gpu = self._gpu is not None and self._gpu.done() and self._gpu.result()
        may_be_llamacpp = engine == "auto" or (engine == "llamacpp" and (body.ngl or 0) > 0)
        if engine == "native" or (may_be_llamacpp and not has_gpu):
            parameters.pop("gpu_layers", None)
        return parameters

    def _enter(self, body: LoadRequest, failure: int) -> tuple[str, bool]:
        """The model's name in the catalogue, and whether this request has put it there."""
        if body.path is None:
            return self._resolve(body.model, failure=failure), False
        settings = model_at(body.path, body.engine).settings()
        if body.model in self._model_registry:
            name = self._model_registry.resolve(body.model)
            entry = self._model_admin.entries[name]
            if os.path.realpath(anchored(entry.settings.source)) == os.path.realpath(
                settings.source
            ):
                return name, False
            if entry.origin != "temporary" or self._state(name) in _IN_SERVICE:
                raise InvalidInput(
                    f"The name '{body.model}' is in use for other files. Choose another name, or "
                    "leave the path out.",
                    param="model_path",
                )
        _with(self._parameters(body, settings), settings)
        if body.model in self._model_registry:
            self._model_admin.withdraw(body.model)
        self._model_admin.admit(body.model, settings)
        return body.model, True

    async def _wait_for(self, name: str, failure: int) -> None:
        try:
            await self._runtime.load(name)
        except TokenrigError as error:
            message = f"{name} could not be loaded. {error.message}"
            raise error_with_status(failure, message, code=LOAD_FAILED) from None


def _with(parameters: Parameters, settings: ModelSettings) -> ModelSettings:
    changes = {setting: value for setting, (_, value) in parameters.items()}
    try:
        return checked(msgspec.to_builtins(settings) | changes, ModelSettings)
    except InvalidInput as error:
        for setting, (param, _) in parameters.items():
            if error.message.startswith(setting):
                raise InvalidInput(error.message.replace(setting, param, 1), param=param) from None
        raise


def _differing(parameters: Parameters, wanted: ModelSettings, loaded: ModelSettings) -> str:
    return ", ".join(
        param
        for setting, (param, _) in parameters.items()
        if getattr(wanted, setting) != getattr(loaded, setting)
    )


def _done(name: str, outcome: str, warnings: list[str]) -> Response:
    for warning in warnings:
        log.warning("%s: %s", name, warning)
    return json_response(Done(f"{name} {outcome}.", " ".join(warnings) or None))
