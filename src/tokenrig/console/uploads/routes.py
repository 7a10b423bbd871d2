"""`/api/uploads`."""

from pathlib import Path
from urllib.parse import quote

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tokenrig.config.values import read_size
from tokenrig.console.context import Site
from tokenrig.console.context_person import Person
from tokenrig.console.route import Route
from tokenrig.console.saved_tests.validation import MOST_IMAGE_BYTES
from tokenrig.console.uploads.routes_inspection import IMAGE_TYPES, Declaration, file_name, inspect
from tokenrig.console.uploads.upload_store import Shelf, Upload
from tokenrig.core.errors import TokenrigError, TooLarge
from tokenrig.server.body_reader import arriving
from tokenrig.store.documents import Kept

_BYTES = "application/octet-stream"


class SavedUpload(Upload, frozen=True, kw_only=True):
    id: str


class UploadRoutes:
    def __init__(self, site: Site) -> None:
        self._site, self._shelf = site, Shelf(site)
        self._limit = read_size("upload_limit", site.setup.settings.upload_limit)

    def routes(self) -> list[Route]:
        one = "/api/uploads/{upload_id}"
        return [
            Route("POST", "/api/uploads", self.add_upload, "user", takes=_BYTES),
            Route("GET", one, self.show_upload, "user"),
            Route("GET", f"{one}/content", self.content, "user", gives=(_BYTES, *IMAGE_TYPES)),
        ]

    async def add_upload(self, person: Person, request: Request, query: Declaration) -> SavedUpload:
        """Check and keep a dataset, a trace or an image. It goes a day after its last use."""
        name = file_name(query.name)
        try:
            with self._site.scratch() as scratch:
                path = scratch / name
                await self._receive(request, path, query)
                return await run_in_threadpool(self._keep, path, query, person)
        except OSError as error:
            raise TokenrigError(
                f"The server can't keep {name}: {error.strerror}. An admin must free some space."
            ) from None

    def show_upload(self, person: Person, upload_id: str) -> SavedUpload:
        """Show an upload's name, size, rows and warnings."""
        return saved_upload(self._shelf.visible(person, upload_id))

    def content(self, person: Person, upload_id: str) -> Response:
        """Download an upload."""
        upload = self._shelf.visible(person, upload_id).value
        how = "inline" if upload.kind == "image" else "attachment"
        headers = {
            "content-disposition": f"{how}; filename*=UTF-8''{quote(upload.name)}",
            "content-length": str(upload.bytes),
        }
        return StreamingResponse(self._shelf.content(upload_id), 200, headers, upload.media_type)

    async def _receive(self, request: Request, path: Path, declared: Declaration) -> None:
        limit, remedy = self._limit, "Upload a smaller one, or ask an admin to raise upload_limit."
        if declared.kind == "image" and limit > MOST_IMAGE_BYTES:
            limit, remedy = MOST_IMAGE_BYTES, "Scale it down."
        too_large = TooLarge(f"{path.name} is over the limit of {limit / 2**20:g} MiB. {remedy}")
        announced = request.headers.get("content-length", "")
        if announced.isdecimal() and int(announced[:20]) > limit:
            raise too_large
        with path.open("wb") as file:
            async for data in arriving(request, self._site.setup.limits.client_seconds):
                if file.tell() + len(data) > limit:
                    raise too_large
                await run_in_threadpool(file.write, data)

    def _keep(self, path: Path, declared: Declaration, person: Person) -> SavedUpload:
        upload = inspect(path, declared, self._limit)
        self._shelf.sweep()
        return saved_upload(self._shelf.add(upload, path, person.id))


def saved_upload(kept: Kept[Upload]) -> SavedUpload:
    return SavedUpload(id=kept.id, **msgspec.structs.asdict(kept.value))
