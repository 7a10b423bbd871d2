"""One row of the table that both the router and the OpenAPI document are made from."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from starlette.requests import Request
from starlette.responses import Response

from tokenrig.protocol.body import Body
from tokenrig.protocol.errors import ErrorReply


@dataclass(frozen=True)
class Endpoint:
    """The handler's docstring is its summary in the OpenAPI document."""

    path: str
    handler: Callable[[Request], Awaitable[Response]]
    # The type of the reply's JSON, or `str` for plain text.
    reply: object
    body: type[Body] | None = None
    # The type of each event, if the reply can be streamed.
    chunk: object = None
    deletes: bool = False
    # A route needs the admin key unless `for_inference` has opened it to the inference key.
    admin: bool = True
    error: object = ErrorReply
    # For a handler that serves several paths. The default is the handler's own name.
    name: str | None = None

    @property
    def operation_id(self) -> str:
        return self.name or self.handler.__name__

    @property
    def method(self) -> str:
        if self.deletes:
            return "DELETE"
        return "GET" if self.body is None else "POST"


def for_inference(*endpoints: Endpoint) -> list[Endpoint]:
    return [replace(endpoint, admin=False) for endpoint in endpoints]
