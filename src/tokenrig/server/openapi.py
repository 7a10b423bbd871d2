"""The OpenAPI document, made from the types that requests are really checked against."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.core.version import __version__
from tokenrig.protocol.errors import ErrorReply
from tokenrig.server.auth import OPEN_PATHS
from tokenrig.server.console_messages import DESCRIPTION_PATH, Arrival
from tokenrig.server.console_proxy import ConsoleProxy
from tokenrig.server.endpoint import Endpoint

_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "api-key": {"type": "apiKey", "in": "header", "name": "api-key"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class Schemas:
    def __init__(self, shapes: Iterable[object], prefix: str = "") -> None:
        used = [ErrorReply, *filter(None, shapes)]
        references, components = msgspec.json.schema_components(
            used, ref_template=f"#/components/schemas/{prefix}{{name}}"
        )
        self._references = dict(zip(used, references, strict=True))
        self.components = {prefix + name: schema for name, schema in components.items()}

    def as_json(self, shape: object) -> dict[str, Any]:
        return {"application/json": {"schema": self._references[shape]}}

    def definition(self, shape: object) -> dict[str, Any]:
        return dict(self.components[self._references[shape]["$ref"].rpartition("/")[2]])


def openapi_document(endpoints: Sequence[Endpoint], *, needs_key: bool) -> dict[str, Any]:
    schemas = Schemas(shape for e in endpoints for shape in (e.body, e.reply, e.chunk, e.error))
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        path = endpoint.path.replace(":path", "")
        paths.setdefault(path, {})[endpoint.method.lower()] = _describe(endpoint, path, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenrig", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas.components, "securitySchemes": _KEY_SCHEMES},
        "security": [{name: []} for name in _KEY_SCHEMES] if needs_key else [],
    }


async def add_console(document: dict[str, Any], console: ConsoleProxy) -> None:
    """Adds the routes under /api, or a note that they are missing if the console can't start."""
    try:
        part = await console.ask(Arrival(method="GET", path=DESCRIPTION_PATH, standing="admin_key"))
    except TokenrigError as error:
        document["info"]["description"] = f"The routes under /api are left out. {error.message}"
    else:
        document["paths"] |= part["paths"]
        document["components"]["schemas"] |= part["schemas"]


def operation(
    name: str, summary: str | None, path: str, content: dict[str, Any], schemas: Schemas
) -> dict[str, Any]:
    described: dict[str, Any] = {
        "operationId": name,
        "summary": summary or "",
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"description": "An error", "content": schemas.as_json(ErrorReply)},
        },
    }
    if names := re.findall(r"{(\w+)}", path):
        described["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
    return described


def _describe(endpoint: Endpoint, path: str, schemas: Schemas) -> dict[str, Any]:
    plain = {"text/plain": {"schema": {"type": "string"}}}
    content = plain if endpoint.reply is str else schemas.as_json(endpoint.reply)
    if endpoint.chunk is not None:
        content["text/event-stream"] = schemas.as_json(endpoint.chunk)["application/json"]
    described = operation(endpoint.operation_id, endpoint.handler.__doc__, path, content, schemas)
    described["responses"]["default"]["content"] = schemas.as_json(endpoint.error)
    if endpoint.admin:
        described["description"] = (
            "If the server has any key or user, this needs TOKENRIG_ADMIN_KEY or an admin's token."
        )
    if endpoint.body is not None:
        described["requestBody"] = {"required": True, "content": schemas.as_json(endpoint.body)}
    if path == "/health":
        described["responses"]["503"] = {"description": "Loading", "content": content}
    if path in OPEN_PATHS:
        described["security"] = []
    return described
