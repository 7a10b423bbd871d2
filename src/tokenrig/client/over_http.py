"""Models behind a URL: tokenrig's server, or any other with OpenAI's API."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from tokenrig.client.backend import USUAL_CONCURRENCY, Model
from tokenrig.config.file import checked
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, ModelNotFound
from tokenrig.core.events import Vectors
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Embedding, Generation
from tokenrig.engines.engine import EventStream
from tokenrig.engines.remote.connection import Upstream
from tokenrig.engines.remote.engine import RemoteEngine
from tokenrig.engines.remote.settings import configured
from tokenrig.protocol.upstream.failures import bad_reply
from tokenrig.protocol.urls import MODELS, parse_address

_KEY = "API_KEY"


class _Listed(msgspec.Struct):
    id: str
    aliases: tuple[str, ...] | None = None
    loaded: bool | None = None
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[_Listed]


def upstream_at(url: str, api_key: str | None, options: Mapping[str, object]) -> Upstream:
    """Without `api_key`, only a provider's own host gets a key, from that provider's variable."""
    if not isinstance(url, str):
        raise InvalidInput("url must be a str, such as http://127.0.0.1:8100.", param="url")
    if api_key is not None and not (isinstance(api_key, str) and api_key.strip()):
        raise InvalidInput("api_key is empty or not a str. Give the key, or None.", param="api_key")
    name = f"the server at {parse_address(url).shown('').rstrip('/')}"
    table = {**options, "source": name, "engine": "openai", "base_url": url}
    environment: Mapping[str, str] = os.environ
    if api_key is not None:
        table["api_key_env"], environment = _KEY, {_KEY: api_key}
    return replace(
        configured(name, checked(table, ModelSettings), environment),
        name=name,
        model=None,
        unreachable_remedy="Check the URL, and that the server is running.",
        key_remedy="",
    )


class OverHttp:
    # The server applies its own limits. These only refuse absurd values before any work is done.
    limits = Limits(
        json_depth=256, choices=2**16, stop_strings=2**16, top_logprobs=2**16, tools=2**16
    )

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        # One for each model, since each learns how its model wants requests spelt.
        self._engines: dict[str | None, RemoteEngine] = {None: RemoteEngine(upstream)}

    def afresh(self) -> "OverHttp":
        return OverHttp(self._upstream)

    async def generate(self, model: str, request: Generation) -> EventStream:
        return await self._engine(model).generate(request)

    async def embed(self, model: str, request: Embedding) -> Vectors:
        return await self._engine(model).embed(request)

    async def concurrency(self, model: str, wanted: int | None) -> int:
        return wanted or USUAL_CONCURRENCY

    async def identity(self, model: str) -> dict[str, Any]:
        return {}

    async def load(self, model: str, settings: Mapping[str, object]) -> None:
        if settings:
            names = ", ".join(settings)
            raise InvalidInput(f"A server loads models as it has them set. Leave out {names}.")
        await self._manage("start", model)

    async def unload(self, model: str) -> None:
        await self._manage("stop", model)

    async def models(self) -> list[Model]:
        try:
            listed = msgspec.convert(await self._engines[None].call("GET", MODELS), _Listing).data
        except msgspec.ValidationError:
            raise bad_reply(f"The answer of {self._upstream.name} is no list of models.") from None
        return [
            Model(id=m.id, aliases=m.aliases or (), loaded=m.loaded, context=m.max_model_len)
            for m in listed
        ]

    async def close(self) -> None:
        for engine in self._engines.values():
            await engine.close()

    async def _manage(self, action: str, model: str) -> None:
        try:
            await self._engines[None].call("POST", f"{MODELS}/{action}", {"model": model})
        except InvalidInput as error:
            if error.code != ModelNotFound.default_code:
                raise
            # These routes say 400 for the sake of cortex.cpp's clients.
            raise ModelNotFound(error.message, param="model") from None

    def _engine(self, model: str) -> RemoteEngine:
        if model not in self._engines:
            self._engines[model] = RemoteEngine(replace(self._upstream, model=model))
        return self._engines[model]
