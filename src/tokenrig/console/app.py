"""Puts the console's parts together."""

import contextlib
import inspect
import re
import typing
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp

from tokenrig.config.machine import home_folder
from tokenrig.console.compare import Compare
from tokenrig.console.context import Site
from tokenrig.console.models import Models
from tokenrig.console.queue.dispatcher import Dispatcher
from tokenrig.console.queue.routes import QueueApi
from tokenrig.console.rendering import asset_routes
from tokenrig.console.route import Route
from tokenrig.console.router import Router
from tokenrig.console.runs.digest_backfill import Backfill
from tokenrig.console.runs.routes import run_routes
from tokenrig.console.saved_tests.pages import TestPages
from tokenrig.console.saved_tests.routes import TestApi
from tokenrig.console.targets.routes import TargetRoutes
from tokenrig.console.uploads.routes import UploadRoutes
from tokenrig.console.users.routes import Login, UserAdmin
from tokenrig.console.users.sessions import Sessions
from tokenrig.console.webhooks.routes import webhook_routes
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.server.console_messages import DESCRIPTION_PATH, Setup
from tokenrig.server.openapi import Schemas, operation
from tokenrig.store.database import Database

_WHO = {
    "anyone": "It needs no key.",
    "user": "Any user may call this for what is theirs, and TOKENRIG_ADMIN_KEY for everything.",
    "admin": "This needs an admin's token, or TOKENRIG_ADMIN_KEY.",
}


def description_route(routes: Sequence[Route]) -> Route:
    def describe() -> dict[str, Any]:
        """Give the paths under /api and their schemas, which /openapi.json includes."""
        return _document([r for r in (*routes, route) if r.path.startswith("/api/")])

    route = Route("GET", DESCRIPTION_PATH, describe, "user")
    return route


def _document(routes: Sequence[Route]) -> dict[str, Any]:
    used = (s for r in routes for s in (*map(r.annotations.get, ("body", "query")), _reply(r)))
    # The prefix keeps these apart from the server's own.
    schemas = Schemas(used, prefix="console.")
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = re.sub(r":\w+}", "}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path, schemas)
    return {"paths": paths, "schemas": schemas.components}


def _operation(route: Route, path: str, schemas: Schemas) -> dict[str, Any]:
    reply, wanted = _reply(route), route.annotations
    content: dict[str, Any] = {kind: {} for kind in route.gives}
    content |= schemas.as_json(reply) if reply else {}
    name = "_".join([route.method.lower(), *re.findall(r"\w+", path)])
    described = operation(name, inspect.getdoc(route.handler), path, content, schemas)
    described |= {"tags": [f"console: {re.split('[/.]', path)[2]}"]}
    described["description"] = _WHO[route.access]
    if route.access == "anyone":
        described["security"] = []
    for parameter in described.get("parameters", ()):
        if wanted.get(parameter["name"]) is int:
            parameter["schema"] = {"type": "integer"}
    if "query" in wanted:
        query = schemas.definition(wanted["query"])
        described.setdefault("parameters", []).extend(
            {"name": key, "in": "query", "required": key in query["required"], "schema": schema}
            for key, schema in query["properties"].items()
        )
    if route.takes or "body" in wanted:
        taken = {route.takes: {}} if route.takes else schemas.as_json(wanted["body"])
        described["requestBody"] = {"required": True, "content": taken}
    return described


def _reply(route: Route) -> object:
    """The type of its JSON, if it gives any."""
    returned = route.annotations.get("return")
    if typing.get_origin(returned) is typing.Annotated:
        base, note = typing.get_args(returned)[:2]
        return base if isinstance(note, msgspec.Meta) else note
    if typing.get_origin(returned) is None and issubclass(returned or Response, Response):
        return None if route.gives else dict[str, Any]
    kinds = typing.get_args(returned)
    return next(k for k in kinds if k is not Response) if Response in kinds else returned


def route_table(site: Site, dispatcher: Dispatcher | None = None) -> list[Route]:
    """Without a running dispatcher, queued runs are left to another console."""
    dispatcher = dispatcher or Dispatcher(site)
    sessions = Sessions(site)
    backfill = Backfill(Digests(site.database))
    routes = [
        *asset_routes(),
        *Login(sessions).routes(),
        *UserAdmin(sessions).routes(),
        *TargetRoutes(site).routes(),
        *TestApi(site).routes(),
        *TestPages(site).routes(),
        *UploadRoutes(site).routes(),
        *QueueApi(site, dispatcher).routes(),
        *run_routes(site, backfill),
        *webhook_routes(site, dispatcher.webhooks),
        *Models(site).routes(),
        *Compare(site, backfill).routes(),
    ]
    return [*routes, description_route(routes)]


@contextlib.asynccontextmanager
async def running_console(setup: Setup) -> AsyncIterator[ASGIApp]:
    home = home_folder()
    with contextlib.closing(Database(home)) as database:
        site = Site(setup, home, database)
        dispatcher = Dispatcher(site)
        routes = route_table(site, dispatcher)
        async with dispatcher.running():
            yield Router(Sessions(site).identify, setup.limits).app(routes)
