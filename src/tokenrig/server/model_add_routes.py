"""The routes that add and delete models."""

from collections.abc import Collection

from starlette.requests import Request
from starlette.responses import Response

from tokenrig.config.file import checked
from tokenrig.config.settings import ModelSettings
from tokenrig.config.values import shown_size, typed_path
from tokenrig.core.errors import ModelNotFound, error_with_status, unsupported
from tokenrig.models.locate import anchored, is_local, split_source
from tokenrig.protocol.body import Body
from tokenrig.protocol.cortex import (
    CancelRequest,
    Done,
    ImportRequest,
    ModelBody,
    PullRequest,
    PullStarted,
    engine_name,
)
from tokenrig.runtime.model_admin import ModelAdmin
from tokenrig.runtime.models_file import AddedModel, check_name
from tokenrig.server.body_reader import BodyReader
from tokenrig.server.endpoint import Endpoint
from tokenrig.server.model_routes import task_of
from tokenrig.server.responses import json_response


class ModelAddRoutes:
    def __init__(self, model_admin: ModelAdmin, reader: BodyReader) -> None:
        self._model_admin = model_admin
        self._read = reader.read

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/v1/models/pull", self.pull_model, PullStarted, PullRequest),
            Endpoint("/v1/models/pull", self.cancel_pull, Done, CancelRequest, deletes=True),
            Endpoint("/v1/models/update", self.update_model, PullStarted, ModelBody),
            Endpoint("/v1/models/import", self.import_model, Done, ImportRequest),
            Endpoint("/v1/models/{id:path}", self.delete_model, Done, deletes=True),
        ]

    async def pull_model(self, request: Request) -> Response:
        """Begin to download and convert a model. Its entry in /v1/models shows the progress."""
        body, extra = await self._read(request, PullRequest)
        refuse_settings(extra)
        return json_response(await begin_pull(self._model_admin, body, extra))

    async def update_model(self, request: Request) -> Response:
        """Begin to pull the newest revision of a model. The old one serves until that is ready."""
        body, extra = await self._read(request, ModelBody)
        refuse_settings(extra)
        return json_response(await begin_update(self._model_admin, body, extra))

    async def cancel_pull(self, request: Request) -> Response:
        """Stop a pull or an update. A later one goes on with what this one has downloaded."""
        body, _ = await self._read(request, CancelRequest)
        if not await self._model_admin.cancel(body.taskId):
            raise ModelNotFound(f"No pull of '{body.taskId[:200]}' is running.", param="taskId")
        return json_response(Done(f"The pull of {body.taskId} is cancelled."))

    async def import_model(self, request: Request) -> Response:
        """Add a file or folder on the server's machine as a model. It is read where it is."""
        body, extra = await self._read(request, ImportRequest)
        refuse_settings(extra)
        try:
            model = model_at(body.modelPath, body.engine, body.tool_format)
            await self._model_admin.import_model(body.model, model)
        except ModelNotFound as error:
            raise error_with_status(400, error.message, param="modelPath") from None
        warning = " ".join(unread(extra, body)) or None
        return json_response(Done(f"{body.model} is imported.", warning))

    async def delete_model(self, request: Request) -> Response:
        """Unload and forget an added model, and delete its converted weights."""
        return json_response(Done(await delete(self._model_admin, request.path_params["id"])))


async def begin_pull(
    model_admin: ModelAdmin, body: PullRequest, extra: Collection[str] = ()
) -> PullStarted:
    name = check_name(body.id or body.source)
    # A name that is served wins over a file of that name.
    local = is_local(body.source) and not (
        body.id is None and name in model_admin.runtime.model_registry
    )
    model = {
        "origin": "imported" if local else "pulled",
        "source": anchored(body.source) if local else body.source,
        "engine": engine_name(body.engine),
        "weights": body.weights,
        "tool_format": body.tool_format or "auto",
    }
    pull, warnings = await model_admin.pull(name, checked(model, AddedModel)), unread(extra, body)
    if model["engine"] not in ("auto", pull.settings.engine):
        warnings.append(f"{name} is here already, and keeps its engine: {pull.settings.engine}.")
    return PullStarted(f"{name} is being pulled.", task_of(pull), " ".join(warnings) or None)


async def begin_update(
    model_admin: ModelAdmin, body: ModelBody, extra: Collection[str] = ()
) -> PullStarted:
    pull = await model_admin.update(body.model)
    warning = " ".join(unread(extra, body)) or None
    return PullStarted(f"{pull.name} is being updated.", task_of(pull), warning)


async def delete(model_admin: ModelAdmin, name: str) -> str:
    """Says what is gone, and what is not."""
    entry, freed = await model_admin.delete(name)
    said = f"{name} is deleted" + (f", which freed {shown_size(freed)}." if freed > 2**20 else ".")
    if entry.origin != "pulled":
        return f"{said} {entry.settings.source} is untouched."
    repository = split_source(entry.settings.source)[0]
    return (
        f"{said} What was downloaded of {repository} stays in the Hugging Face cache, which other "
        "programs share. 'hf cache rm' frees it."
    )


def model_at(path: str, engine: str | None, tool_format: str | None = None) -> AddedModel:
    """Being absolute, the path is never taken for a name to download."""
    source = str(typed_path(path).absolute())
    model = {"origin": "imported", "source": source, "engine": engine_name(engine)}
    return checked(model | {"tool_format": tool_format or "auto"}, AddedModel)


def refuse_settings(fields: Collection[str]) -> None:
    """Among them are those that would run a program, read a file or send a key somewhere."""
    for field in fields:
        if field in ModelSettings.__struct_fields__:
            raise unsupported(field, "Only the configuration can set it.")


def unread(fields: Collection[str], body: Body) -> list[str]:
    unknown = sorted(field[:80] for field in fields if field not in body.hints)
    return [f"Unknown, and ignored: {', '.join(unknown[:20])}."] if unknown else []
