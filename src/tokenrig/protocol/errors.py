"""Errors in OpenAI's shape."""

from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tokenrig.core.errors import TokenrigError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(msgspec.Struct):
    error: ErrorDetail
    message: Annotated[str, Meta(description="On cortex.cpp's routes.")] | UnsetType = UNSET


def detail_of(error: TokenrigError) -> ErrorDetail:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    # A file's name can hold bytes that are not text.
    message = error.message.encode(errors="replace").decode()
    kind = error.kind or _TYPES.get(error.status, usual)
    return ErrorDetail(message, kind, error.param, error.code)


def encode_error(error: TokenrigError, *, for_cortex: bool = False) -> bytes:
    detail = detail_of(error)
    return msgspec.json.encode(ErrorReply(detail, detail.message if for_cortex else UNSET))
