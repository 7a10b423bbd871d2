"""Turns the route table into a Starlette app.

Starlette matches the path and the method. Around each handler, this module checks access, validates
the query and the body, and turns the result or the error into a page or JSON.

Handlers run at a lower CPU priority, so that pages don't slow the models down. A priority can't be
raised again, and a child process inherits that of the thread that starts it. So only the handlers'
threads are lowered, and load tests are started from the main thread, in sessions of their own.
"""

import contextlib
import inspect
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace
from starlette import routing
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp

from tokenrig.console.context import Principal
from tokenrig.console.rendering import Page, Renderer
from tokenrig.console.route import Route
from tokenrig.core.errors import Forbidden, InvalidInput, NotFound, TokenrigError, Unauthorized
from tokenrig.core.limits import Limits
from tokenrig.core.validation import locate, suggest
from tokenrig.server.body_reader import BodyReader
from tokenrig.server.responses import json_response, refusal

T = TypeVar("T")

# This gives a quarter of a contested core. With a tenth, a login took seconds on a busy machine.
_NICENESS = 5

log = logging.getLogger("tokenrig")

LOGIN_PAGE = "/console/login"
_ANONYMOUS_BODY_BYTES = 2**16
_HEADERS = {
    # plotly writes styles of its own as it draws.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}

# Raises `Unauthorized` if the request has no valid credentials.
Identify = Callable[[Request], Principal]


async def _read_arguments(
    route: Route, request: Request, principal: Principal | None, reader: BodyReader
) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, annotation in route.annotations.items():
        if name == "return":
            continue
        if annotation is Request:
            arguments[name] = request
        elif annotation is Principal:
            arguments[name] = principal
        elif name == "query":
            arguments[name] = _typed(_query(request, annotation), annotation, strict=False)
        elif name == "body":
            arguments[name] = _typed(await reader.read_object(request), annotation, strict=True)
        else:
            arguments[name] = request.path_params[name]
    return arguments


def _query(request: Request, shape: Any) -> dict[str, Any]:
    """Empty values are dropped, because a form sends them for fields that were left blank."""
    lists = {f.encode_name for f in msgspec.structs.fields(shape) if str(f.type).startswith("list")}
    given = request.query_params
    return {k: given.getlist(k) if k in lists else given[k] for k in given if given[k]}


def _typed(given: Mapping[str, Any], shape: Any, *, strict: bool) -> Any:
    known = shape.__struct_encode_fields__
    for name in given.keys() - known:
        raise InvalidInput(f"There is no field '{name[:80]}'. {suggest(name, known)}", param=name)
    try:
        return msgspec.convert(given, shape, strict=strict)
    except msgspec.ValidationError as error:
        place, problem = locate(error)
        raise InvalidInput(f"Invalid '{place}': {problem[:300]}.", param=place) from None


def lower_session_priority() -> None:
    """With Linux's autogroups, a thread's niceness has no effect on other sessions."""
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICENESS))


async def _in_lowered_thread(work: Callable[..., T], /, *values: object, **named: object) -> T:
    return await run_in_threadpool(_lowered, partial(work, *values, **named))


def _lowered(work: Callable[[], T]) -> T:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
    return work()


class Router:
    def __init__(self, identify: Identify, limits: Limits) -> None:
        self._identify = identify
        self._reader = BodyReader(limits)
        self._anonymous_reader = BodyReader(replace(limits, body_bytes=_ANONYMOUS_BODY_BYTES))
        self._renderer = Renderer()

    def app(self, routes: Sequence[Route]) -> ASGIApp:
        app = Starlette(
            routes=list(map(self._entry, routes)), exception_handlers={HTTPException: self._unknown}
        )
        app.router.redirect_slashes = False
        return app

    def _entry(self, route: Route) -> routing.Route:
        async def handle(request: Request) -> Response:
            return await self._answer(route, request)

        return routing.Route(route.path, handle, methods=[route.method])

    async def _unknown(self, request: Request, error: Exception) -> Response:
        """Answers a wrong path or method. Someone who has not signed in is asked to do so first."""

        def refuse() -> None:
            missing = NotFound(f"There is nothing at {request.method} {request.url.path[:200]}.")
            missing.status = getattr(error, "status_code", 404)
            raise missing

        return await self._answer(Route("GET", "", refuse, "user"), request)

    async def _answer(self, route: Route, request: Request) -> Response:
        principal = None
        try:
            if route.access != "anyone":
                principal = await run_in_threadpool(self._identify, request)
                if route.access == "admin" and not principal.admin:
                    raise Forbidden("Only an admin may do this. Ask one.", code="admin_required")
            response = await self._call(route, request, principal)
        except TokenrigError as error:
            response = self._failure(error, request, principal)
        except ClientDisconnect:
            response = Response(status_code=400)
        except Exception:
            log.exception("The console failed at %s %s", route.method, route.path)
            failure = TokenrigError("The console failed. The server's log has the cause.")
            response = self._failure(failure, request, principal)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _call(self, route: Route, request: Request, principal: Principal | None) -> Response:
        reader = self._reader if principal else self._anonymous_reader
        arguments = await _read_arguments(route, request, principal, reader)
        if inspect.iscoroutinefunction(route.handler):
            answer = await route.handler(**arguments)
        else:
            answer = await _in_lowered_thread(route.handler, **arguments)
        if isinstance(answer, Page):
            path = request.scope["path"]
            return await _in_lowered_thread(self._renderer.render, answer, principal, path)
        return answer if isinstance(answer, Response) else json_response(answer)

    def _failure(
        self, error: TokenrigError, request: Request, principal: Principal | None
    ) -> Response:
        path, query = request.scope["path"], request.scope["query_string"].decode("latin-1")
        if path.startswith("/api/"):
            return refusal(error)
        if isinstance(error, Unauthorized):
            wanted = urlencode({"next": f"{path}?{query}" if query else path})
            return RedirectResponse(f"{LOGIN_PAGE}?{wanted}", 303)
        page = Page("failure.html", {"error": error}, error.status)
        return self._renderer.render(page, principal, path)
