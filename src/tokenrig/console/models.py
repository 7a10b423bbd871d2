"""The pages and calls about the served models. The server itself does the work."""

from typing import Annotated
from urllib.parse import quote

from msgspec import Meta

from tokenrig.console.context import Site
from tokenrig.console.models_cards import card
from tokenrig.console.rendering import Page
from tokenrig.console.route import Route, Shape
from tokenrig.console.server_client import Host
from tokenrig.core.errors import InvalidInput, ModelNotFound
from tokenrig.protocol.cortex import Done, PullStarted, Text
from tokenrig.protocol.models import ActiveModels
from tokenrig.protocol.urls import MODELS


class Named(Shape, frozen=True):
    model: Text


class Wanted(Shape, frozen=True):
    model: Annotated[Text, Meta(description="A Hugging Face name, or a path on the server.")]
    id: Annotated[Text, Meta(description="The name to serve it under.")] | None = None
    weights: Annotated[str, Meta(description="What to convert safetensors to.")] | None = None


class Chosen(Shape, frozen=True):
    model: str | None = None


class Models:
    def __init__(self, site: Site) -> None:
        self._host = Host(site.setup)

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

    async def playground_page(self, query: Chosen) -> Page:
        models = [each.model for each in map(card, (await self.list_served()).models) if each.chats]
        names = [model.id for model in models]
        usual = next((model.id for model in models if model.loaded), None)
        missing = None if query.model in names else query.model
        chosen = query.model if query.model in names else usual
        context = {"names": names, "chosen": chosen, "missing": missing}
        return Page("models/playground.html", context)

    async def list_served(self) -> ActiveModels:
        """List the models with their state, memory, queue and throughput."""
        return await self._host.call("GET", "/activity", ActiveModels)

    async def load(self, body: Named) -> Done:
        """Load a model, and answer when it is ready."""
        return await self._host.call("POST", f"{MODELS}/start", Done, body)

    async def unload(self, body: Named) -> Done:
        """Unload a model once its requests have ended."""
        return await self._host.call("POST", f"{MODELS}/stop", Done, body)

    async def pull(self, body: Wanted) -> PullStarted:
        """Begin to download and convert a model. Its entry in /api/models shows the progress."""
        try:
            return await self._host.call("POST", f"{MODELS}/pull", PullStarted, body)
        except InvalidInput as error:
            if error.code == "name_in_use" and body.id is not None:
                error.param = "id"
            raise

    async def drop_pull(self, body: Named) -> Done:
        """Stop a pull, or take a failed one off the list."""
        models = (await self.list_served()).models
        if not any(model.id == body.model and model.pull for model in models):
            raise ModelNotFound(f"'{body.model[:200]}' is not being pulled.", param="model")
        if any(model.id == body.model and model.state == "failed" for model in models):
            await self._host.call("DELETE", f"{MODELS}/{quote(body.model, safe='')}", Done)
            return Done(f"The failed pull of {body.model} is off the list.")
        return await self._host.call("DELETE", f"{MODELS}/pull", Done, {"taskId": body.model})
