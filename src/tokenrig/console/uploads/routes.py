"""The API calls under /api/uploads, and the checks that an uploaded file must pass."""

import contextlib
import gzip
import re
import zlib
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import msgspec
from msgspec import Meta
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tokenrig.config.values import read_size, shown_size
from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.route import RequestSchema, Route
from tokenrig.console.saved_tests.field_labels import reworded
from tokenrig.console.saved_tests.validation import MOST_IMAGE_BYTES
from tokenrig.console.uploads.upload_store import Kind, Upload, UploadStore
from tokenrig.core.errors import InvalidInput, TokenrigError, TooLarge
from tokenrig.loadtest.datasets.reader import read_rows
from tokenrig.loadtest.options import read_columns
from tokenrig.loadtest.rows import Endpoint
from tokenrig.server.body_reader import arriving
from tokenrig.store.documents import StoredDocument

# No SVG: it can hold scripts.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
IMAGE_TYPES = tuple(_SIGNATURES)
_LONGEST_NAME_BYTES = 200
# A run writes the rows to disk, and a small gzip file can hold very many.
_MOST_GROWTH = 8

_BYTES = "application/octet-stream"


class UploadQuery(RequestSchema, frozen=True, kw_only=True):
    name: Annotated[str, Meta(description="The file's name, whose ending tells its format.")]
    kind: Kind
    # The test's own options, so that the file is checked as the run will read it.
    encoding: Annotated[str, Meta(max_length=40, pattern=r"^[\w. -]+$")] | None = None
    columns: Annotated[str, Meta(max_length=1000)] | None = None
    endpoint: Endpoint = "chat"


def file_name(typed: str) -> str:
    """Returns a safe name: it has no folder, and can't be taken for a flag or a home folder."""
    name = re.split(r"[/\\]", typed)[-1].strip().lstrip("~-")
    if not name.strip(".") or not name.isprintable() or len(name.encode()) > _LONGEST_NAME_BYTES:
        raise InvalidInput("The file needs a short, plain name. Rename it.", param="name")
    return name


def inspect(path: Path, declared: UploadQuery, limit: int) -> Upload:
    size = path.stat().st_size
    if declared.kind == "image":
        return Upload(name=path.name, kind="image", bytes=size, media_type=_image_type(path))
    most = _MOST_GROWTH * limit
    too_large = f"{path.name} unpacks to over {shown_size(most)}. Upload fewer rows."
    if _inflates_beyond(path, most):
        raise TooLarge(too_large, param=declared.kind)
    notes: list[str] = []
    count = unpacked = 0
    try:
        for row in read_rows(
            path,
            shown_as=Path(path.name),
            encoding=declared.encoding,
            columns=read_columns(declared.columns),
            endpoint=declared.endpoint,
            timed=declared.kind == "trace",
            by_turn=False,
            note=notes.append,
        ):
            count += 1
            unpacked += len(msgspec.msgpack.encode(row))
            if unpacked > most:
                raise TooLarge(too_large)
    except InvalidInput as error:
        raise type(error)(reworded(error.message), param=declared.kind) from None
    warnings = list(map(reworded, notes))
    return Upload(name=path.name, kind=declared.kind, bytes=size, rows=count, warnings=warnings)


def _inflates_beyond(path: Path, most: int) -> bool:
    """Checks a gzip file's raw size, since counting rows misses blank lines and ignored columns.

    A damaged file passes here, and the dataset reader reports it.
    """
    with contextlib.suppress(OSError, EOFError, zlib.error), gzip.open(path) as file:
        return file.seek(most + 1) > most
    return False


def _image_type(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(16)
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return media_type
    raise InvalidInput(f"{path.name} is not a PNG, JPEG, GIF or WebP image. Save it as one.")


class SavedUpload(Upload, frozen=True, kw_only=True):
    id: str


class UploadRoutes:
    def __init__(self, context: ConsoleContext) -> None:
        self._context, self._upload_store = context, UploadStore(context)
        self._limit = read_size("upload_limit", context.setup.settings.upload_limit)

    def routes(self) -> list[Route]:
        one = "/api/uploads/{upload_id}"
        return [
            Route("POST", "/api/uploads", self.add_upload, "user", takes=_BYTES),
            Route("GET", one, self.show_upload, "user"),
            Route("GET", f"{one}/content", self.content, "user", gives=(_BYTES, *IMAGE_TYPES)),
        ]

    async def add_upload(
        self, principal: Principal, request: Request, query: UploadQuery
    ) -> SavedUpload:
        """Check and keep a dataset, a trace or an image. It goes a day after its last use."""
        name = file_name(query.name)
        try:
            with self._context.scratch() as scratch:
                path = scratch / name
                await self._receive(request, path, query)
                return await run_in_threadpool(self._keep, path, query, principal)
        except OSError as error:
            raise TokenrigError(
                f"The server can't keep {name}: {error.strerror}. An admin must free some space."
            ) from None

    def show_upload(self, principal: Principal, upload_id: str) -> SavedUpload:
        """Show an upload's name, size, rows and warnings."""
        return saved_upload(self._upload_store.visible(principal, upload_id))

    def content(self, principal: Principal, upload_id: str) -> Response:
        """Download an upload."""
        upload = self._upload_store.visible(principal, upload_id).value
        how = "inline" if upload.kind == "image" else "attachment"
        headers = {
            "content-disposition": f"{how}; filename*=UTF-8''{quote(upload.name)}",
            "content-length": str(upload.bytes),
        }
        return StreamingResponse(
            self._upload_store.content(upload_id), 200, headers, upload.media_type
        )

    async def _receive(self, request: Request, path: Path, declared: UploadQuery) -> None:
        limit, remedy = self._limit, "Upload a smaller one, or ask an admin to raise upload_limit."
        if declared.kind == "image" and limit > MOST_IMAGE_BYTES:
            limit, remedy = MOST_IMAGE_BYTES, "Scale it down."
        too_large = TooLarge(f"{path.name} is over the limit of {limit / 2**20:g} MiB. {remedy}")
        announced = request.headers.get("content-length", "")
        if announced.isdecimal() and int(announced[:20]) > limit:
            raise too_large
        with path.open("wb") as file:
            async for data in arriving(request, self._context.setup.limits.client_seconds):
                if file.tell() + len(data) > limit:
                    raise too_large
                await run_in_threadpool(file.write, data)

    def _keep(self, path: Path, declared: UploadQuery, principal: Principal) -> SavedUpload:
        upload = inspect(path, declared, self._limit)
        self._upload_store.sweep()
        return saved_upload(self._upload_store.add(upload, path, principal.id))


def saved_upload(stored: StoredDocument[Upload]) -> SavedUpload:
    return SavedUpload(id=stored.id, **msgspec.structs.asdict(stored.value))
