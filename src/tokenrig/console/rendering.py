"""Renders pages, and serves their styles and scripts."""

import functools
import gzip
import mimetypes
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tokenrig.console.context import Principal
from tokenrig.console.route import Route
from tokenrig.core.errors import NotFound
from tokenrig.loadtest.report.page.environment import TEMPLATES, plotly_path, template_environment

_PLOTLY = "plotly.js"
_FILES = {
    path.name: path
    for path in (
        *(Path(__file__).parent / "static").iterdir(),
        TEMPLATES / "parts.css",
        TEMPLATES / "charts.js",
    )
}


def asset_url(name: str) -> str:
    return f"/console/static/{name}?v={_checksum(name):08x}"


def asset_routes() -> list[Route]:
    return [Route("GET", "/console/static/{name}", _asset, "anyone")]


def _asset(request: Request, name: str) -> Response:
    if name != _PLOTLY and name not in _FILES:
        raise NotFound("There is no such file.")
    headers = {"cache-control": "public, max-age=31536000, immutable", "vary": "accept-encoding"}
    kind = mimetypes.MimeTypes().guess_type(name)[0]
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(_compressed(name), 200, headers | {"content-encoding": "gzip"}, kind)
    return Response(_content(name), 200, headers, kind)


def _content(name: str) -> bytes:
    return (plotly_path() if name == _PLOTLY else _FILES[name]).read_bytes()


@functools.cache
def _checksum(name: str) -> int:
    return zlib.crc32(_content(name))


@functools.cache
def _compressed(name: str) -> bytes:
    return gzip.compress(_content(name), 1)


@dataclass(frozen=True)
class Page:
    # A path under templates/.
    template: str
    variables: Mapping[str, object] = field(default_factory=dict)
    status: int = 200


class Renderer:
    def __init__(self) -> None:
        environment = self._environment = template_environment(Path(__file__).parent / "templates")
        environment.auto_reload = False
        environment.globals["asset"] = asset_url
        environment.filters.update(plain=msgspec.to_builtins, stamp=_stamp)

    def render(self, page: Page, principal: Principal | None, path: str) -> Response:
        template = self._environment.get_template(page.template)
        text = template.render(page.variables, principal=principal, path=path)
        return Response(text.encode(errors="replace"), page.status, media_type="text/html")


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
