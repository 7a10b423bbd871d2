"""The routes that describe models and engines."""

import shutil
import time

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tokenrig.core.errors import Conflict, InvalidInput
from tokenrig.engines.registry import ENGINES, has_extra, spec_of
from tokenrig.protocol.cortex import (
    Done,
    EngineEntry,
    EngineList,
    LoadedModel,
    LoadedModels,
    ModelBody,
    ModelStatus,
)
from tokenrig.protocol.models import (
    ActiveModel,
    ActiveModels,
    Model,
    ModelList,
    ModelState,
    PullFailure,
    PullTask,
)
from tokenrig.runtime.defaults import model_defaults
from tokenrig.runtime.loaded_model import Status
from tokenrig.runtime.model_admin import Entry, ModelAdmin, Pull
from tokenrig.server.body_reader import BodyReader
from tokenrig.server.endpoint import Endpoint, for_inference
from tokenrig.server.responses import json_response

_CREATED = int(time.time())


class ModelRoutes:
    def __init__(self, model_admin: ModelAdmin, reader: BodyReader) -> None:
        self._model_admin = model_admin
        self._runtime = model_admin.runtime
        self._read = reader.read

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/v1/models/status/{id:path}", self.is_running, Done),
            *for_inference(
                Endpoint("/v1/models", self.list_models, ModelList),
                Endpoint("/v1/models/{id:path}", self.show_model, Model),
            ),
            Endpoint("/activity", self.list_activity, ActiveModels),
            Endpoint("/v1/engines", self.list_engines, EngineList),
            Endpoint("/inferences/server/models", self.list_loaded, LoadedModels),
            Endpoint("/inferences/server/modelstatus", self.model_status, ModelStatus, ModelBody),
        ]

    async def list_models(self, request: Request) -> Response:
        """List the models that requests may name, and those being pulled."""
        return json_response(ModelList("list", describe_all(self._model_admin)))

    async def show_model(self, request: Request) -> Response:
        """Describe one model, by name or alias."""
        name = request.path_params["id"]
        if not name:
            return await self.list_models(request)
        if name not in self._model_admin.pulls:
            name = self._runtime.model_registry.resolve(name)
        return json_response(describe(self._model_admin, name))

    async def list_activity(self, request: Request) -> Response:
        """List the models with their memory, queue and throughput at this moment."""
        models = [_active(self._model_admin, model) for model in describe_all(self._model_admin)]
        return json_response(ActiveModels(models))

    async def is_running(self, request: Request) -> Response:
        """Answer 200 if the model is loaded, and otherwise 400."""
        name = request.path_params["id"]
        self._loaded(name, InvalidInput)
        return json_response(Done(f"{name} is loaded."))

    async def model_status(self, request: Request) -> Response:
        """Describe a loaded model. Answer 409 if it is not loaded."""
        body, _ = await self._read(request, ModelBody)
        data = msgspec.json.encode(self._loaded(body.model, Conflict).info).decode()
        return json_response(ModelStatus(f"{body.model} is loaded.", True, data))

    async def list_loaded(self, request: Request) -> Response:
        """List the loaded models, with their memory in bytes."""
        loaded = []
        for name in self._model_admin.entries:
            status = self._runtime.status(name)
            if status.state == "loaded" and (info := status.info) and status.loaded_at:
                since, vram = int(1000 * status.loaded_at), None if info.on_gpu else 0
                sizes = info.weight_bytes, status.resident, vram
                loaded.append(LoadedModel(name, "model", info.name, since, *sizes))
        return json_response(LoadedModels("list", loaded))

    async def list_engines(self, request: Request) -> Response:
        """List the engines, whether each is installed, and what it can do beyond plain text."""
        engines = []
        for name, kind in ENGINES.items():
            installed = has_extra(name) and (not kind.program or bool(shutil.which(kind.program)))
            engines.append(EngineEntry(name, "engine", installed, sorted(kind.capabilities)))
        return json_response(EngineList("list", engines))

    def _loaded(self, name: str, refusal: type[InvalidInput]) -> Status:
        model_registry = self._runtime.model_registry
        if name in model_registry:
            status = self._runtime.status(model_registry.resolve(name))
            if status.state == "loaded":
                return status
        raise refusal(f"{name[:200]} is not loaded.", param="model", code="model_not_loaded")


def describe_all(model_admin: ModelAdmin) -> list[Model]:
    return [describe(model_admin, name) for name in {**model_admin.entries, **model_admin.pulls}]


def describe(model_admin: ModelAdmin, name: str) -> Model:
    status, pull = model_admin.runtime.status(name), model_admin.pulls.get(name)
    entry = model_admin.entries.get(name) or Entry("pulled", model_admin.pulls[name].settings)
    settings = model_admin.runtime.model_registry.models.get(name, entry.settings)
    state: ModelState = status.state
    if pull is not None and name not in model_admin.entries:
        state = "pulling" if pull.status == "running" else "failed"
    return Model(
        *(name, "model", _CREATED, "tokenrig", settings.aliases),
        loaded=state == "loaded",
        max_model_len=status.info.context if status.info else settings.context,
        state=state,
        engine=status.info.name if status.info else settings.engine,
        origin=entry.origin,
        load_error=status.history.error and _encodable(status.history.error),
        pull=None if pull is None else task_of(pull),
        task=status.info.task if status.info else entry.settings.task,
        defaults=model_defaults(settings, status.info),
    )


def _active(model_admin: ModelAdmin, model: Model) -> ActiveModel:
    status, entry = model_admin.runtime.status(model.id), model_admin.entries.get(model.id)
    remote = entry is not None and spec_of(entry.settings).remote
    info, activity, meter = status.info, status.activity, status.history.output
    return ActiveModel(
        **msgspec.structs.asdict(model),
        remote=remote,
        memory_bytes=status.memory if info and not remote else None,
        slots=info.slots if info else None,
        in_flight=status.requests,
        running=None if activity is None else activity.running,
        waiting=None if activity is None else activity.waiting,
        output_tokens_per_s=round(meter.per_second(), 1),
        last_minute=meter.last_minute(),
    )


def task_of(pull: Pull) -> PullTask:
    progress, error = pull.progress, pull.error
    failure = None if error is None else PullFailure(_encodable(error.message), error.status)
    return PullTask(
        *(pull.name, "Model", pull.status, progress.stage, progress.done, progress.total, failure),
        waiting=progress.waiting,
        updated=pull.updated,
    )


def _encodable(message: str) -> str:
    """A file's name can hold bytes that are not text."""
    return message.encode(errors="replace").decode()
