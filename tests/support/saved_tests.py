"""Targets, tests and uploads, made through the console's API."""

import struct
import zlib
from urllib.parse import urlencode


def _chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


# One grey pixel.
PNG = b"\x89PNG\r\n\x1a\n" + b"".join(
    map(
        _chunk,
        (
            b"IHDR" + struct.pack(">II5B", 1, 1, 8, 0, 0, 0, 0),
            b"IDAT" + zlib.compress(b"\0\x80"),
            b"IEND",
        ),
    )
)


def add_target(admin, url, model="simulated", **fields):
    """Gives its id."""
    return admin.api("POST", "/targets", {"url": url, "model": model, **fields})["id"]


def add_test(visitor, target, name="A test", webhooks=(), **options):
    """`options` are those of `bench`. Gives its id."""
    body = {"name": name, "target": target, "options": options, "webhooks": list(webhooks)}
    return visitor.api("POST", "/tests", body)["id"]


def add_upload(visitor, name, content, kind="dataset"):
    """Gives its id."""
    return visitor.api("POST", f"/uploads?{urlencode({'name': name, 'kind': kind})}", content)["id"]
