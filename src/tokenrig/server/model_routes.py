"""The routes about models: OpenAI's list under /v1/models, and our admin API under /admin/models.

A model's name may hold slashes, so it can only be the end of a path. Actions therefore take it in
their body. A handler runs to its end even if its client leaves, so a failed load is always undone.
"""

from collections.abc import Collection

from starlette.requests import Request
from starlette.responses import Response

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.validation import suggest
from tokenrig.protocol.admin import (
    ADMIN_MODELS,
    Done,
    ImportModel,
    LoadDone,
    LoadModel,
    NamedModel,
    PullModel,
    PullStarted,
)
from tokenrig.protocol.body import B
from tokenrig.protocol.models import ActiveModel, ActiveModels, Model, ModelList
from tokenrig.runtime.model_admin import Override
from tokenrig.server.admin_api import AdminApi
from tokenrig.server.body_reader import BodyReader
from tokenrig.server.endpoint import Endpoint, for_inference
from tokenrig.server.responses import json_response


class ModelRoutes:
    def __init__(self, api: AdminApi, reader: BodyReader) -> None:
        self._api = api
        self._reader = reader

    def endpoints(self) -> list[Endpoint]:
        one_model = f"{ADMIN_MODELS}/{{id:path}}"
        return [
            *for_inference(
                Endpoint("/v1/models", self.list_models, ModelList),
                Endpoint("/v1/models/{id:path}", self.show_model, Model),
            ),
            Endpoint("/activity", self.admin_list, ActiveModels, name="list_activity"),
            Endpoint(ADMIN_MODELS, self.admin_list, ActiveModels),
            Endpoint(one_model, self.admin_show, ActiveModel),
            Endpoint(one_model, self.admin_delete, Done, deletes=True),
            Endpoint(f"{ADMIN_MODELS}/load", self.admin_load, LoadDone, LoadModel),
            Endpoint(f"{ADMIN_MODELS}/unload", self.admin_unload, Done, NamedModel),
            Endpoint(f"{ADMIN_MODELS}/pull", self.admin_pull, PullStarted, PullModel),
            Endpoint(f"{ADMIN_MODELS}/update", self.admin_update, PullStarted, NamedModel),
            Endpoint(f"{ADMIN_MODELS}/cancel", self.admin_cancel, Done, NamedModel),
            Endpoint(f"{ADMIN_MODELS}/import", self.admin_import, Done, ImportModel),
        ]

    async def list_models(self, request: Request) -> Response:
        """List the models that requests may name, and those being pulled."""
        return json_response(ModelList("list", self._api.models()))

    async def show_model(self, request: Request) -> Response:
        """Describe one model, by name or alias."""
        if name := request.path_params["id"]:
            return json_response(self._api.model(name))
        return await self.list_models(request)

    async def admin_list(self, request: Request) -> Response:
        """List the models with their memory, queue and throughput at this moment."""
        return json_response(ActiveModels(list(map(self._api.with_activity, self._api.models()))))

    async def admin_show(self, request: Request) -> Response:
        """Describe one model, by name or alias, with its memory, queue and throughput."""
        if name := request.path_params["id"]:
            return json_response(self._api.with_activity(self._api.model(name)))
        return await self.admin_list(request)

    async def admin_load(self, request: Request) -> Response:
        """Load a model unless it is loaded, and answer when it is ready."""
        body = await self._read(request, LoadModel)
        overrides = {name: Override(name, value) for name, value in body.settings().items()}
        return json_response(await self._api.load(body.model, overrides))

    async def admin_unload(self, request: Request) -> Response:
        """Unload a model once its requests have ended, and forget the settings of its load."""
        body = await self._read(request, NamedModel)
        return json_response(await self._api.unload(body.model))

    async def admin_pull(self, request: Request) -> Response:
        """Begin to download and convert a model. The `pull` of its entry shows the progress."""
        return json_response(await self._api.pull(await self._read(request, PullModel)))

    async def admin_update(self, request: Request) -> Response:
        """Begin to pull the newest revision of a model. The old one serves until that is ready."""
        body = await self._read(request, NamedModel)
        return json_response(await self._api.update(body.model))

    async def admin_cancel(self, request: Request) -> Response:
        """Stop a pull or an update. A later one goes on with what this one has downloaded."""
        body = await self._read(request, NamedModel)
        return json_response(await self._api.cancel(body.model))

    async def admin_import(self, request: Request) -> Response:
        """Add a file or folder on the server's machine as a model. It is read where it is."""
        return json_response(await self._api.import_model(await self._read(request, ImportModel)))

    async def admin_delete(self, request: Request) -> Response:
        """Unload and forget an added model, and delete its converted weights."""
        return json_response(await self._api.delete(request.path_params["id"]))

    async def _read(self, request: Request, shape: type[B]) -> B:
        """Unlike the inference routes, these refuse a field that they don't know."""
        body, unknown = await self._reader.read(request, shape)
        refuse_settings(unknown)
        if unknown:
            field = next(iter(unknown))[:80]
            remedy = suggest(field, shape.__struct_fields__)
            raise InvalidInput(f"Unknown field '{field}'. {remedy}", param=field)
        return body


def refuse_settings(fields: Collection[str]) -> None:
    """Some settings run a program, read a file or send a key, so no request may give them."""
    for field in fields:
        if field in ModelSettings.__struct_fields__:
            raise unsupported(field, "Only the configuration can set it.")
