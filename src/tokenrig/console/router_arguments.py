"""From a request to the arguments of its route's handler."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.requests import Request

from tokenrig.console.context_person import Person
from tokenrig.console.route import Route
from tokenrig.core.errors import InvalidInput
from tokenrig.core.validation import locate, suggest
from tokenrig.server.body_reader import BodyReader


async def read_arguments(
    route: Route, request: Request, person: Person | None, reader: BodyReader
) -> dict[str, Any]:
    wanted = route.annotations
    offered = {"person": person, "request": request, **request.path_params}
    if "query" in wanted:
        offered["query"] = _typed(_query(request, wanted["query"]), wanted["query"], strict=False)
    if "body" in wanted:
        offered["body"] = _typed(await reader.read_object(request), wanted["body"], strict=True)
    return {name: offered[name] for name in wanted if name != "return"}


def _query(request: Request, shape: Any) -> dict[str, Any]:
    """An empty value is one that was left out, as a form sends it."""
    lists = {f.encode_name for f in msgspec.structs.fields(shape) if str(f.type).startswith("list")}
    given = request.query_params
    return {k: given.getlist(k) if k in lists else given[k] for k in given if given[k]}


def _typed(given: Mapping[str, Any], shape: Any, *, strict: bool) -> Any:
    known = shape.__struct_encode_fields__
    for name in given.keys() - known:
        raise InvalidInput(f"There is no field '{name[:80]}'. {suggest(name, known)}", param=name)
    try:
        return msgspec.convert(given, shape, strict=strict)
    except msgspec.ValidationError as error:
        place, problem = locate(error)
        raise InvalidInput(f"Invalid '{place}': {problem[:300]}.", param=place) from None
