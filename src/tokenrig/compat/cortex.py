"""cortex.cpp's API: its bodies, and its routes as an adapter over our admin API.

The adapter renames fields, gives errors the statuses that cortex.cpp's clients expect, and warns of
the fields that had no effect. `AdminApi` does the work.
"""

import asyncio
import contextlib
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from tokenrig.config.engine_specs import ENGINES
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import (
    Conflict,
    InvalidInput,
    ModelNotFound,
    TokenrigError,
    error_with_status,
    unsupported,
)
from tokenrig.engines.local.gpu import uses_gpu
from tokenrig.engines.registry import has_extra
from tokenrig.models.locate import anchored
from tokenrig.protocol.admin import Done, ImportModel, PullModel, PullStarted, Text
from tokenrig.protocol.body import B, Body, Decoded, Unsupported
from tokenrig.runtime.loaded_model import Status
from tokenrig.runtime.model_admin import LOAD_FAILED, Override, Overrides
from tokenrig.server.admin_api import model_at
from tokenrig.server.app import NativeApi
from tokenrig.server.endpoint import Endpoint
from tokenrig.server.model_routes import refuse_settings
from tokenrig.server.responses import json_response

log = logging.getLogger("tokenrig")

# Our inference routes that cortex.cpp serves under another path as well.
_INFERENCE_PATHS = {
    "/v1/chat/completions": "/inferences/server/chat_completion",
    "/v1/embeddings": "/inferences/server/embedding",
}
# Our setting for each of cortex.cpp's load parameters.
_SETTINGS = {
    "ctx_len": "context",
    "ngl": "gpu_layers",
    "n_parallel": "slots",
    "cpu_threads": "threads",
    "cache_type": "cache_type",
    "flash_attn": "flash_attention",
    "use_mmap": "mmap",
    "mlock": "mlock",
    "tool_format": "tool_format",
    "caching_enabled": "prefix_cache",
}
# The values with which llama.cpp leaves a parameter to the server.
_AUTOMATIC = {"ctx_len": (0, -1), "ngl": (-1,), "cpu_threads": (0, -1)}
_NO_VISION = "Serve it with the llama-server engine, and give --mmproj in its args."
_NO_GPU = "ngl has no effect: it needs the llamacpp engine, in a build that sees a GPU."
_TEMPLATES = {"prompt_template", "system_prompt", "user_prompt", "ai_prompt"}


class ModelBody(Body, frozen=True):
    fate = "is ignored"

    model: Text


class UnloadRequest(Body, frozen=True):
    fate = ModelBody.fate

    model_id: Text | None = None
    model: Text | None = None

    def name(self) -> str:
        if (name := self.model_id or self.model) is None:
            raise InvalidInput("Name the model in 'model_id' or 'model'.", param="model_id")
        return name


class LoadRequest(ModelBody, frozen=True):
    unsupported = {
        "mmproj": Unsupported(_NO_VISION, ("",)),
        "vision_model": Unsupported(_NO_VISION, (False,)),
        "pre_prompt": Unsupported("Send it as a system message.", ("",)),
        "stop": Unsupported("Send it with each request.", ([], "")),
        "n_predict": Unsupported("Send max_tokens with each request.", (-1,)),
        "grammar_file": Unsupported("Send response_format with each request.", ("",)),
        "grp_attn_n": Unsupported("The context can't exceed the model's own.", (1,)),
        "ctx_shift": Unsupported("A reply ends when the context is full.", (False,)),
    }
    hints = frozenset({"text_model", "grp_attn_w"})

    engine: str | None = None
    model_path: Text | None = None
    llama_model_path: Text | None = None
    ctx_len: int | None = None
    ngl: int | None = None
    n_parallel: int | None = None
    n_batch: int | None = None
    n_ubatch: int | None = None
    cpu_threads: int | None = None
    cache_type: str | None = None
    flash_attn: bool | None = None
    use_mmap: bool | None = None
    mlock: bool | None = None
    caching_enabled: bool | None = None
    tool_format: str | None = None
    cont_batching: bool = True
    embedding: bool = False
    model_type: Literal["llm", "embedding"] | None = None

    @property
    def path(self) -> str | None:
        return self.llama_model_path or self.model_path

    def overrides(self) -> dict[str, Override]:
        found: dict[str, Override] = {}
        for param, setting in _SETTINGS.items():
            value = getattr(self, param)
            if value is not None:
                found[setting] = Override(
                    param, None if value in _AUTOMATIC.get(param, ()) else value
                )
        # We have one size, that of a forward pass, which in llama.cpp is the smaller of the two.
        sizes = {"n_batch": self.n_batch, "n_ubatch": self.n_ubatch}
        if given := [(param, size) for param, size in sizes.items() if size is not None]:
            found["batch_tokens"] = Override(*min(given, key=lambda pair: pair[1]))
        if not self.cont_batching:
            if self.n_parallel not in (None, 1):
                raise unsupported("cont_batching", "It is always on. Set n_parallel to 1 instead.")
            found["slots"] = Override("cont_batching", 1)
        if self.embedding and self.model_type == "llm":
            raise unsupported("embedding", "A model either writes or embeds. Load it twice.")
        if self.model_type is not None:
            task = "generate" if self.model_type == "llm" else "embed"
            found["task"] = Override("model_type", task)
        elif self.embedding:
            found["task"] = Override("embedding", "embed")
        return found


class PullRequest(ModelBody, frozen=True):
    # In cortex.cpp, `name` is only a title to display.
    hints = frozenset({"name"})

    id: Annotated[Text, Meta(description="The name to serve it under.")] | None = None
    engine: str | None = None
    weights: str | None = None
    tool_format: str | None = None

    def native(self) -> PullModel:
        return PullModel(
            model=self.model,
            name=self.id,
            engine=self.engine,
            weights=self.weights,
            tool_format=self.tool_format,
        )


class CancelRequest(Body, frozen=True):
    fate = ModelBody.fate

    taskId: Text


class ImportRequest(ModelBody, frozen=True):
    unsupported = {"option": Unsupported("The file is read where it is.", ("symlink",))}
    hints = PullRequest.hints

    modelPath: Text
    engine: str | None = None
    tool_format: str | None = None

    def native(self) -> ImportModel:
        return ImportModel(
            model=self.model, path=self.modelPath, engine=self.engine, tool_format=self.tool_format
        )


class ModelStatus(msgspec.Struct):
    message: str
    model_loaded: bool
    model_data: Annotated[str, Meta(description="JSON.")]


class LoadedModel(msgspec.Struct):
    id: str
    object: Literal["model"]
    engine: str
    start_time: Annotated[int, Meta(description="Unix time in milliseconds.")]
    model_size: int
    ram: int
    vram: Annotated[int | None, Meta(description="Null on a GPU, where it isn't measured.")]


class LoadedModels(msgspec.Struct):
    object: Literal["list"]
    data: list[LoadedModel]


class EngineEntry(msgspec.Struct):
    id: str
    object: Literal["engine"]
    installed: bool
    capabilities: list[str]


class EngineList(msgspec.Struct):
    object: Literal["list"]
    data: list[EngineEntry]


class CortexRoutes:
    """cortex.cpp has two sets of routes for loading, and they answer with different statuses."""

    def __init__(self, native: NativeApi) -> None:
        self._api = native.admin_api
        self._admin = native.admin_api.admin
        self._runtime = self._admin.runtime
        self._registry = self._runtime.model_registry
        self._read = native.reader.read
        self._inference = native.inference
        self._gpu: asyncio.Task[bool] | None = None

    def endpoints(self) -> list[Endpoint]:
        aliases = [
            replace(e, path=_INFERENCE_PATHS[e.path], name=f"{e.operation_id}_for_cortex")
            for e in self._inference
            if e.path in _INFERENCE_PATHS
        ]
        return [
            *aliases,
            Endpoint("/v1/models/start", self.start_model, Done, LoadRequest),
            Endpoint("/v1/models/stop", self.stop_model, Done, ModelBody),
            Endpoint("/v1/models/status/{id:path}", self.is_running, Done),
            Endpoint("/v1/models/pull", self.pull_model, PullStarted, PullRequest),
            Endpoint("/v1/models/pull", self.cancel_pull, Done, CancelRequest, deletes=True),
            Endpoint("/v1/models/update", self.update_model, PullStarted, ModelBody),
            Endpoint("/v1/models/import", self.import_model, Done, ImportRequest),
            Endpoint("/v1/models/{id:path}", self.delete_model, Done, deletes=True),
            Endpoint("/v1/engines", self.list_engines, EngineList),
            Endpoint("/inferences/server/loadmodel", self.load_model, Done, LoadRequest),
            Endpoint("/inferences/server/unloadmodel", self.unload_model, Done, UnloadRequest),
            Endpoint("/inferences/server/modelstatus", self.model_status, ModelStatus, ModelBody),
            Endpoint("/inferences/server/models", self.list_loaded, LoadedModels),
        ]

    async def start_model(self, request: Request) -> Response:
        """Load a model, unless it is loaded."""
        body, extra = await self._read_load(request)
        with _failing_with(400):
            return json_response(await self._load(body, extra))

    async def load_model(self, request: Request) -> Response:
        """Load a model. Answer 409 if it is loaded."""
        body, extra = await self._read_load(request)
        with _failing_with(500):
            if not self._admin.is_in_service(body.model):
                return json_response(await self._load(body, extra))
            # A client that is told that the model is loaded will use it at once.
            await self._admin.wait_until_loaded(self._registry.resolve(body.model))
        raise Conflict(f"{body.model} is already loaded.", param="model")

    async def stop_model(self, request: Request) -> Response:
        """Unload a model once its requests have ended, unless it is unloaded."""
        body, _ = await self._read(request, ModelBody)
        with _failing_with(400):
            return json_response(await self._api.unload(body.model))

    async def unload_model(self, request: Request) -> Response:
        """Unload a model once its requests have ended. Answer 409 if it is not loaded."""
        body, _ = await self._read(request, UnloadRequest)
        if not self._admin.is_in_service(body.name()):
            raise Conflict(f"{body.name()} is not loaded.", param="model")
        return json_response(await self._api.unload(body.name()))

    async def pull_model(self, request: Request) -> Response:
        """Begin to download and convert a model. Its entry in /v1/models shows the progress."""
        body, extra = await self._read_checked(request, PullRequest)
        started = await self._api.pull(body.native())
        started.warning = _joined(_unknown_fields(extra, body), started.warning)
        return json_response(started)

    async def update_model(self, request: Request) -> Response:
        """Begin to pull the newest revision of a model. The old one serves until that is ready."""
        body, extra = await self._read_checked(request, ModelBody)
        started = await self._api.update(body.model)
        started.warning = _unknown_fields(extra, body)
        return json_response(started)

    async def cancel_pull(self, request: Request) -> Response:
        """Stop a pull or an update. A later one goes on with what this one has downloaded."""
        body, _ = await self._read(request, CancelRequest)
        with _renaming_param("model", "taskId"):
            return json_response(await self._api.cancel(body.taskId))

    async def import_model(self, request: Request) -> Response:
        """Add a file or folder on the server's machine as a model. It is read where it is."""
        body, extra = await self._read_checked(request, ImportRequest)
        with _renaming_param("path", "modelPath"):
            done = await self._api.import_model(body.native())
        return json_response(Done(done.message, _unknown_fields(extra, body)))

    async def delete_model(self, request: Request) -> Response:
        """Unload and forget an added model, and delete its converted weights."""
        return json_response(await self._api.delete(request.path_params["id"]))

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
        for name in self._admin.entries:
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

    async def _read_checked(self, request: Request, shape: type[B]) -> Decoded[B]:
        decoded = await self._read(request, shape)
        refuse_settings(decoded.extra)
        return decoded

    async def _read_load(self, request: Request) -> Decoded[LoadRequest]:
        """Also looks for a GPU now, so that nothing is awaited between a load's checks and it."""
        decoded = await self._read_checked(request, LoadRequest)
        if decoded.body.ngl is not None:
            self._gpu = self._gpu or asyncio.create_task(uses_gpu("llamacpp"))
            await self._gpu
        return decoded

    def _loaded(self, name: str, refusal: type[InvalidInput]) -> Status:
        if name in self._registry:
            status = self._runtime.status(self._registry.resolve(name))
            if status.state == "loaded":
                return status
        raise refusal(f"{name[:200]} is not loaded.", param="model", code="model_not_loaded")

    async def _load(self, body: LoadRequest, extra: dict[str, object]) -> Done:
        warnings = [_unknown_fields(extra.keys() - _TEMPLATES, body)]
        if templates := sorted(extra.keys() & _TEMPLATES):
            warnings.append(f"The model's own chat template is used, not {', '.join(templates)}.")
        temporary = self._temporary_model(body)
        overrides = self._overrides(body, temporary or self._registry.settings(body.model))
        if (body.ngl or 0) > 0 and "gpu_layers" not in overrides:
            warnings.append(_NO_GPU)
        done = await self._api.load(body.model, overrides, temporary)
        for warning in filter(None, warnings):
            log.warning("%s: %s", done.model, warning)
        return Done(done.message, _joined(*warnings, done.warning))

    def _temporary_model(self, body: LoadRequest) -> ModelSettings | None:
        """The model at the request's path. None if there is no path, or the name already has it."""
        if body.path is None:
            return None
        settings = model_at(body.path, body.engine).settings()
        if body.model in self._registry:
            entry = self._admin.entries[self._registry.resolve(body.model)]
            known_path = os.path.realpath(anchored(entry.settings.source))
            if known_path == os.path.realpath(settings.source):
                return None
            if entry.origin != "temporary" or self._admin.is_in_service(body.model):
                raise InvalidInput(
                    f"The name '{body.model}' is in use for other files. Choose another name, or "
                    "leave the path out.",
                    param="model_path",
                )
        return settings

    def _overrides(self, body: LoadRequest, settings: ModelSettings) -> Overrides:
        """Drops `ngl` where there is no GPU for it.

        Clients send it as an upper bound, whatever the machine. So it must neither fail a load nor
        keep `auto` from choosing the native engine.
        """
        overrides, engine = body.overrides(), settings.engine
        has_gpu = self._gpu is not None and self._gpu.done() and self._gpu.result()
        may_be_llamacpp = engine == "auto" or (engine == "llamacpp" and (body.ngl or 0) > 0)
        if engine == "native" or (may_be_llamacpp and not has_gpu):
            overrides.pop("gpu_layers", None)
        return overrides


@contextlib.contextmanager
def _failing_with(status: int) -> Iterator[None]:
    """cortex.cpp has one status for an unknown model and a failed load. It varies by route."""
    try:
        yield
    except TokenrigError as error:
        if not (isinstance(error, ModelNotFound) or error.code == LOAD_FAILED):
            raise
        raise error_with_status(status, error.message, param=error.param, code=error.code) from None


@contextlib.contextmanager
def _renaming_param(ours: str, theirs: str) -> Iterator[None]:
    try:
        yield
    except TokenrigError as error:
        if error.param == ours:
            error.param = theirs
        raise


def _unknown_fields(fields: Collection[str], body: Body) -> str | None:
    unknown = sorted(field[:80] for field in fields if field not in body.hints)
    return f"Unknown, and ignored: {', '.join(unknown[:20])}." if unknown else None


def _joined(*warnings: str | None) -> str | None:
    return " ".join(filter(None, warnings)) or None
