"""A row of the console's route table, from which the router and the OpenAPI document are made."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

Access = Literal["anyone", "user", "admin"]


class RequestSchema(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of request bodies and queries. A subclass must repeat `frozen=True`."""


@dataclass(frozen=True)
class Route:
    """A page (GET, under /console) or an API call (under /api). Every change is an API call.

    The handler declares what it needs. A `Request` and a `Person` are passed by their type. `body`
    and `query` are validated against their annotations, and other names come from the path.

    The handler returns a `Page`, a `Response`, or a value to send as JSON. It runs in a thread
    unless it is a coroutine. Its docstring is its OpenAPI summary, and the return type
    `Annotated[Response, T]` documents a response whose JSON is a `T`.
    """

    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str
    handler: Callable[..., object]
    # Only admins may call a route unless it says otherwise. With `user`, the handler must still
    # check who owns what is asked for.
    access: Access = "admin"
    # The media types of a body and of replies that are not JSON, for the OpenAPI document.
    takes: str | None = None
    gives: tuple[str, ...] = ()

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return typing.get_type_hints(self.handler, include_extras=True)
