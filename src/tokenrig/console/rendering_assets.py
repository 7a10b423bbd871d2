"""Styles and scripts. Each one's URL changes with its content, so browsers may keep it for good."""

import functools
import gzip
import mimetypes
import zlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from tokenrig.console.route import Route
from tokenrig.core.errors import NotFound
from tokenrig.loadtest.report.page.environment import TEMPLATES, plotly_path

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
