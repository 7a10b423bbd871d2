"""Builds the ASGI app: the route table, inside authentication, the access log and CORS."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tokenrig.config.settings import Settings
from tokenrig.core.errors import InvalidInput, TokenrigError, error_with_status
from tokenrig.core.request_memory import MemoryPool
from tokenrig.runtime.model_admin import ModelAdmin
from tokenrig.server.access_log import AccessLog
from tokenrig.server.admin_api import AdminApi
from tokenrig.server.auth import Auth, check_admin, cors_origins
from tokenrig.server.body_reader import BodyReader
from tokenrig.server.console_proxy import ConsoleProxy
from tokenrig.server.endpoint import Endpoint, for_inference
from tokenrig.server.inference_routes import InferenceRoutes
from tokenrig.server.metrics import Metrics, MonitoringRoutes
from tokenrig.server.model_routes import ModelRoutes
from tokenrig.server.openapi import add_console, openapi_document
from tokenrig.server.request_record import CLIENT_LEFT
from tokenrig.server.responses import error_response, json_response
from tokenrig.server.store_watch import StoreWatch


@dataclass(frozen=True)
class NativeApi:
    """What an adapter for another server's API builds its routes on."""

    admin_api: AdminApi
    reader: BodyReader
    inference: Sequence[Endpoint]


Adapter = Callable[[NativeApi], list[Endpoint]]


def create_app(
    admin: ModelAdmin,
    settings: Settings,
    keys: Mapping[str, str],
    is_ready: Callable[[], bool],
    console: ConsoleProxy,
    store_watch: StoreWatch,
    *,
    exposed: bool,
    adapter: Adapter | None = None,
) -> ASGIApp:
    metrics, reader = Metrics(admin.runtime), BodyReader(settings.limits)
    inference = for_inference(*InferenceRoutes(admin.runtime, settings, reader).endpoints())
    admin_api = AdminApi(admin)
    endpoints = [
        *inference,
        *for_inference(*MonitoringRoutes(metrics, is_ready).endpoints()),
        *ModelRoutes(admin_api, reader).endpoints(),
        *(adapter(NativeApi(admin_api, reader, inference)) if adapter else ()),
    ]

    def route(endpoint: Endpoint) -> Route:
        async def handle(request: Request) -> Response:
            if endpoint.admin:
                check_admin(request.scope, keys)
            admin.refresh()
            return await endpoint.handler(request)

        return Route(endpoint.path, handle, methods=[endpoint.method])

    async def openapi(request: Request) -> Response:
        document = openapi_document(endpoints, needs_key=request.scope["standing"] != "local")
        await add_console(document, console)
        return json_response(document)

    routes = map(route, sorted(endpoints, key=_matching_order))
    handlers = dict.fromkeys((TokenrigError, HTTPException, ClientDisconnect, Exception), _failed)
    api = Starlette(routes=[*routes, Route("/openapi.json", openapi)], exception_handlers=handlers)
    authenticated = Auth(api, console, store_watch, settings.server, keys, exposed=exposed)
    pool = MemoryPool(settings.limits.request_memory)
    app = AccessLog(authenticated, metrics, pool, log_prompts=settings.server.log_prompts)
    if origins := cors_origins(settings.server):
        # CORS wraps `Auth`, because a browser's preflight request has no key, and because a page
        # must be able to read a refusal.
        shown = ["retry-after", "retry-after-ms", "x-request-id", "x-upstream-request-id"]
        shown += [
            f"x-ratelimit-{figure}-{unit}"
            for figure in ("limit", "remaining", "reset")
            for unit in ("requests", "tokens")
        ]
        return CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=shown)
    return app


def _matching_order(endpoint: Endpoint) -> tuple[bool, int]:
    """A model's name at the end of a path matches anything, so more specific paths go first."""
    prefix, has_name, _ = endpoint.path.partition("{")
    return (True, -len(prefix)) if has_name else (False, 0)


async def _failed(request: Request, error: Exception) -> Response:
    scope = request.scope
    if isinstance(error, TokenrigError):
        return error_response(error, scope)
    if isinstance(error, ClientDisconnect):
        return error_response(error_with_status(CLIENT_LEFT, "The body ended early."), scope)
    if isinstance(error, HTTPException):
        unknown = InvalidInput(
            f"There is no route {request.method} {request.scope['path'][:200]}. "
            "OpenAI's routes start with /v1, and /openapi.json lists them all."
        )
        unknown.status = error.status_code
        response = error_response(unknown, scope)
        response.headers.update(error.headers or {})
        return response
    return error_response(TokenrigError("The server failed. Its log has the cause."), scope)
