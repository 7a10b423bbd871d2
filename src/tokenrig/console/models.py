"""The Models and Playground pages, and /api/models, which passes each call on to the server."""

from typing import Annotated
from urllib.parse import quote

import msgspec
from msgspec import Meta

from tokenrig.config.values import shown_size
from tokenrig.console.context import ConsoleContext
from tokenrig.console.rendering import Page
from tokenrig.console.route import RequestSchema, Route
from tokenrig.console.server_client import ServerClient
from tokenrig.core.errors import InvalidInput, ModelNotFound, TokenrigError
from tokenrig.loadtest.report.page.formatting import DASH, format_number
from tokenrig.protocol.admin import ADMIN_MODELS, Done, NamedModel, PullModel, PullStarted, Text
from tokenrig.protocol.models import ActiveModel, ActiveModels, PullTask
from tokenrig.runtime.model_admin import LOAD_FAILED

_BADGES = {"loaded": "good", "pulling": "loading", "unloading": "warn"}


class Card(msgspec.Struct, frozen=True, kw_only=True):
    model: ActiveModel
    # The CSS class of the state's badge.
    look: str
    served: bool
    chats: bool
    # Titles and values.
    figures: list[tuple[str, str]]
    # The SVG points of the last minute's throughput, in a box of 59 by 20.
    points: str
    progress: str | None


def card(model: ActiveModel) -> Card:
    served, peak = model.state not in ("pulling", "failed"), max(1, *model.last_minute)
    heights = (20 - 19 * tokens / peak for tokens in model.last_minute)
    return Card(
        model=model,
        look=_BADGES.get(model.state, model.state),
        served=served,
        chats=served and model.task != "embed",
        figures=_figures(model),
        points=" ".join(f"{x},{y:.1f}" for x, y in enumerate(heights)),
        progress=_progress(model.pull) if model.pull and model.pull.status == "running" else None,
    )


def _figures(model: ActiveModel) -> list[tuple[str, str]]:
    if model.running is None:
        queue = [("In flight", _requests(model.in_flight))]
    else:
        slots = f" of {model.slots:,} slots" if model.slots else ""
        queue = [("Running", f"{model.running:,}{slots}"), ("Waiting", _requests(model.waiting))]
    memory = DASH if model.memory_bytes is None else shown_size(model.memory_bytes)
    return [
        *queue,
        ("Memory", "on the remote" if model.remote else memory),
        ("Context", format_number(model.max_model_len, " tokens")),
    ]


def _requests(count: int | None) -> str:
    return format_number(count, " request" if count == 1 else " requests")


def _progress(pull: PullTask) -> str:
    if pull.waiting:
        return f"Waiting for another process that is {pull.stage} it…"
    stage = pull.stage.capitalize()
    if pull.stage == "downloading":
        whole = f" of {shown_size(pull.total)}" if pull.total else ""
        return f"{stage}: {shown_size(pull.done)}{whole}"
    return f"{stage}: {pull.done / pull.total:.0%}" if pull.total else f"{stage}…"


class ModelName(RequestSchema, frozen=True):
    model: Text


class ModelToPull(RequestSchema, frozen=True):
    model: Annotated[Text, Meta(description="A Hugging Face name, or a path on the server.")]
    id: Annotated[Text, Meta(description="The name to serve it under.")] | None = None
    weights: Annotated[str, Meta(description="What to convert safetensors to.")] | None = None


class PlaygroundQuery(RequestSchema, frozen=True):
    model: str | None = None


class ModelRoutes:
    def __init__(self, context: ConsoleContext) -> None:
        self._server = ServerClient(context.setup)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/console/models", self.models_page, "user"),
            Route("GET", "/console/playground", self.playground_page, "user"),
            Route("GET", "/api/models", self.list_served, "user"),
            Route("POST", "/api/models/load", self.load),
            Route("POST", "/api/models/unload", self.unload),
            Route("POST", "/api/models/pull", self.pull),
            Route("POST", "/api/models/cancel-pull", self.drop_pull),
        ]

    async def models_page(self) -> Page:
        listed = await self.list_served()
        return Page("models/list.html", {"cards": list(map(card, listed.models))})

    async def playground_page(self, query: PlaygroundQuery) -> Page:
        models = [each.model for each in map(card, (await self.list_served()).models) if each.chats]
        names = [model.id for model in models]
        usual = next((model.id for model in models if model.loaded), None)
        missing = None if query.model in names else query.model
        chosen = query.model if query.model in names else usual
        variables = {"names": names, "chosen": chosen, "missing": missing}
        return Page("models/playground.html", variables)

    async def list_served(self) -> ActiveModels:
        """List the models with their state, memory, queue and throughput."""
        return await self._server.call("GET", ADMIN_MODELS, ActiveModels)

    async def load(self, body: ModelName) -> Done:
        """Load a model, and answer when it is ready."""
        return await self._load_or_unload("load", body.model)

    async def unload(self, body: ModelName) -> Done:
        """Unload a model once its requests have ended."""
        return await self._load_or_unload("unload", body.model)

    async def pull(self, body: ModelToPull) -> PullStarted:
        """Begin to download and convert a model. Its entry in /api/models shows the progress."""
        pull = PullModel(model=body.model, name=body.id, weights=body.weights)
        try:
            return await self._server.call("POST", f"{ADMIN_MODELS}/pull", PullStarted, pull)
        except InvalidInput as error:
            if error.code == "name_in_use" and body.id is not None:
                error.param = "id"
            raise

    async def drop_pull(self, body: ModelName) -> Done:
        """Stop a pull, or take a failed one off the list."""
        models = (await self.list_served()).models
        if not any(model.id == body.model and model.pull for model in models):
            raise ModelNotFound(f"'{body.model[:200]}' is not being pulled.", param="model")
        if any(model.id == body.model and model.state == "failed" for model in models):
            await self._server.call("DELETE", f"{ADMIN_MODELS}/{quote(body.model, safe='')}", Done)
            return Done(f"The failed pull of {body.model} is off the list.")
        return await self._server.call("POST", f"{ADMIN_MODELS}/cancel", Done, body)

    async def _load_or_unload(self, action: str, model: str) -> Done:
        """/api answers 400 for an unknown model and for a failed load, unlike the admin API."""
        try:
            return await self._server.call(
                "POST", f"{ADMIN_MODELS}/{action}", Done, NamedModel(model=model)
            )
        except TokenrigError as error:
            if error.code not in (ModelNotFound.default_code, LOAD_FAILED):
                raise
            raise InvalidInput(error.message, param=error.param, code=error.code) from None
