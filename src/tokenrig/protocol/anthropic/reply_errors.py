"""Errors in Anthropic's shape."""

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.protocol.errors import detail_of

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class MessagesErrorDetail(msgspec.Struct):
    type: str
    message: str


class MessagesError(msgspec.Struct, tag="error"):
    error: MessagesErrorDetail
    request_id: str | None = None

    @classmethod
    def of(cls, error: TokenrigError, request_id: str | None = None) -> "MessagesError":
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        message = detail_of(error).message
        if error.code == "context_length_exceeded" and not message.startswith("prompt is too long"):
            # This shape has no code, so clients look for Anthropic's words.
            message = f"prompt is too long. {message}"
        return cls(MessagesErrorDetail(_TYPES.get(error.status, usual), message), request_id)
