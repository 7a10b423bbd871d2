"""Finds out whether a file is what it was uploaded as."""

import contextlib
import gzip
import re
import zlib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from tokenrig.config.values import shown_size
from tokenrig.console.route import Shape
from tokenrig.console.saved_tests.field_labels import reworded
from tokenrig.console.uploads.upload_store import Kind, Upload
from tokenrig.core.errors import InvalidInput, TooLarge
from tokenrig.loadtest.datasets.reader import read_rows
from tokenrig.loadtest.options import read_columns
from tokenrig.loadtest.rows import Endpoint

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


class Declaration(Shape, frozen=True, kw_only=True):
    name: Annotated[str, Meta(description="The file's name, whose ending tells its format.")]
    kind: Kind
    # As the test will have them.
    encoding: Annotated[str, Meta(max_length=40, pattern=r"^[\w. -]+$")] | None = None
    columns: Annotated[str, Meta(max_length=1000)] | None = None
    endpoint: Endpoint = "chat"


def file_name(typed: str) -> str:
    """One that stays in its folder, and that `bench` won't take for a flag or a home folder."""
    name = re.split(r"[/\\]", typed)[-1].strip().lstrip("~-")
    if not name.strip(".") or not name.isprintable() or len(name.encode()) > _LONGEST_NAME_BYTES:
        raise InvalidInput("The file needs a short, plain name. Rename it.", param="name")
    return name


def inspect(path: Path, declared: Declaration, limit: int) -> Upload:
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
    """Blank lines and ignored columns give no rows to count. The reader explains a damaged file."""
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
