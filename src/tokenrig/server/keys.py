"""The server's keys, which come from the environment and never from a file of settings."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from tokenrig.core.errors import InvalidInput

if TYPE_CHECKING:
    from starlette.datastructures import Headers

ADMIN_VARIABLE = "TOKENRIG_ADMIN_KEY"
KEY_VARIABLES = ("TOKENRIG_API_KEY", ADMIN_VARIABLE)


def read_keys(environment: Mapping[str, str]) -> dict[str, str]:
    """The keys that are set, by the name of their environment variable."""
    keys = {name: key for name in KEY_VARIABLES if (key := environment.get(name, "").strip())}
    for name, key in keys.items():
        if not (key.isascii() and key.isprintable()):
            raise InvalidInput(f"{name} can't be sent in a header. Use printable ASCII only.")
    return keys


def offered_keys(headers: "Headers") -> Iterator[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield token.strip()
    yield from map(str.strip, headers.getlist("api-key") + headers.getlist("x-api-key"))
