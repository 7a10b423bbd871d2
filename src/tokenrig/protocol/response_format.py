"""`response_format`, as far as every engine agrees on it."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput
from tokenrig.core.validation import locate

ResponseFormat = Annotated[
    dict[str, Any],
    Meta(
        description="Its type is text, json_object, or json_schema with name, schema and strict "
        "under json_schema. Any other type is passed on to a remote or a managed program."
    ),
]


class _Typed(msgspec.Struct):
    type: str


class _Schema(msgspec.Struct):
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _JsonFormat(_Schema):
    """Some servers take the schema beside the type, and their clients send it there."""

    json_schema: _Schema | None = None


def read_format(given: dict[str, Any] | None) -> dict[str, Any] | None:
    """It is kept as it came, since a remote may know more types and keys."""
    if given is None:
        return None
    try:
        kind = msgspec.convert(given, _Typed).type
        if kind in ("json_object", "json_schema"):
            read = msgspec.convert(given, _JsonFormat)
            if kind == "json_schema" and read.json_schema is None and read.schema is None:
                raise _invalid("json_schema", 'a value is required: {"name": ..., "schema": ...}')
    except msgspec.ValidationError as error:
        raise _invalid(*locate(error)) from None
    return None if kind == "text" else given


def _invalid(place: str, problem: str) -> InvalidInput:
    param = f"response_format.{place}"
    return InvalidInput(f"Invalid '{param}': {problem}.", param=param)
