"""Describes the routes under /api. The server merges this part into its /openapi.json.

Schemas and operations are built by `server/openapi.py`. This module adds what only the console's
routes have: typed queries, uploads and downloads, and three levels of access.
"""

import inspect
import re
import typing
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.responses import Response

from tokenrig.console.route import Route
from tokenrig.server.console_messages import DESCRIPTION_PATH
from tokenrig.server.openapi import Schemas, operation

_ACCESS_DESCRIPTIONS = {
    "anyone": "It needs no key.",
    "user": "Any user may call this for what is theirs, and TOKENRIG_ADMIN_KEY for everything.",
    "admin": "This needs an admin's token, or TOKENRIG_ADMIN_KEY.",
}


def openapi_route(routes: Sequence[Route]) -> Route:
    """Returns the route that describes `routes` and itself."""

    def describe() -> dict[str, Any]:
        """Give the paths under /api and their schemas, which /openapi.json includes."""
        return _document([r for r in (*routes, route) if r.path.startswith("/api/")])

    route = Route("GET", DESCRIPTION_PATH, describe, "user")
    return route


def _document(routes: Sequence[Route]) -> dict[str, Any]:
    used = (s for r in routes for s in (*map(r.annotations.get, ("body", "query")), _reply_type(r)))
    # The prefix keeps these schemas apart from the server's, some of which have the same names.
    schemas = Schemas(used, prefix="console.")
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {"paths": paths, "schemas": schemas.components}


def _operation(route: Route, schemas: Schemas) -> dict[str, Any]:
    reply, annotations = _reply_type(route), route.annotations
    content: dict[str, Any] = {media_type: {} for media_type in route.gives}
    content |= schemas.as_json(reply) if reply else {}
    name = "_".join([route.method.lower(), *re.findall(r"\w+", route.path)])
    described = operation(name, inspect.getdoc(route.handler), route.path, content, schemas)
    described["tags"] = [f"console: {re.split('[/.]', route.path)[2]}"]
    described["description"] = _ACCESS_DESCRIPTIONS[route.access]
    if route.access == "anyone":
        described["security"] = []
    if "query" in annotations:
        query = schemas.definition(annotations["query"])
        described.setdefault("parameters", []).extend(
            {"name": key, "in": "query", "required": key in query["required"], "schema": schema}
            for key, schema in query["properties"].items()
        )
    if route.takes or "body" in annotations:
        taken = {route.takes: {}} if route.takes else schemas.as_json(annotations["body"])
        described["requestBody"] = {"required": True, "content": taken}
    return described


def _reply_type(route: Route) -> object:
    """Returns the type of the route's JSON reply, or None if it replies only with files."""
    returned = route.annotations["return"]
    if typing.get_origin(returned) is typing.Annotated:
        base, note = typing.get_args(returned)[:2]
        return base if isinstance(note, msgspec.Meta) else note
    if typing.get_origin(returned) is None and issubclass(returned, Response):
        return None if route.gives else dict[str, Any]
    union = typing.get_args(returned)
    return next(kind for kind in union if kind is not Response) if Response in union else returned
