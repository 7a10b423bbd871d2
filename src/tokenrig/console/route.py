"""One row of the table that the router, the OpenAPI document and the test of access read."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

Access = Literal["anyone", "user", "admin"]


class Shape(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of bodies and queries. Theirs must say `frozen=True` too."""


@dataclass(frozen=True)
class Route:
    """Pages are GET alone, under /console. Every change is JSON under /api.

    The handler's parameters are filled by name: `person`, `request`, `body` and `query` (each read
    as its annotation), and those of the path. It returns a `Page`, a `Response`, or what becomes
    JSON. Unless it is a coroutine, it runs in a thread. Its docstring is its OpenAPI summary,
    and `Annotated[Response, T]` says there that a response holds a T.
    """

    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str
    handler: Callable[..., object]
    # With `user`, the handler still checks whose thing is asked for.
    access: Access = "admin"
    # For the OpenAPI document, where these are not JSON: media types.
    takes: str | None = None
    gives: tuple[str, ...] = ()

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return typing.get_type_hints(self.handler, include_extras=True)
